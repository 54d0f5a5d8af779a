#include "engine/lower/matmul_trial.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <random>
#include <set>

#include "engine/aten/tensors.h"
#include "engine/lower/tolerance.h"
#include "engine/lower/trial.h"
#include "kernels/matmul.h"

namespace respool {
namespace {

constexpr int64_t kPeriod = 65521;  // a prime, so that no two rows are alike

c10::ScalarType scalar_type_of(DType dtype) {
  int type = 0;
  while (dtype_of(static_cast<c10::ScalarType>(type)) != dtype) ++type;
  return static_cast<c10::ScalarType>(type);
}

// Normally distributed, on the host.
at::Tensor period_of(int64_t series) {
  static const auto* const values = [] {
    auto* made = new std::vector<float>(2 * kPeriod);
    std::mt19937 random;  // NOLINT(cert-msc32-c,cert-msc51-cpp)
    std::ranges::generate(*made, [&, normal = std::normal_distribution<float>()]() mutable { return normal(random); });
    return made;
  }();
  return at::from_blob(const_cast<float*>(values->data()) + series * 977 % kPeriod, {kPeriod}, at::kFloat);
}

void repeat_into(const at::Tensor& flat, const at::Tensor& period) {
  const at::Tensor values = period.to(flat.scalar_type()).to(flat.device());
  const int64_t whole = flat.numel() / kPeriod * kPeriod;
  flat.narrow(0, 0, whole).view({whole / kPeriod, kPeriod}).copy_(values);
  flat.narrow(0, whole, flat.numel() - whole).copy_(values.narrow(0, 0, flat.numel() - whole));
}

void mirror(const at::Tensor& matrix, double sign) {
  constexpr int64_t kRowsAtOnce = 512;
  const int64_t half = matrix.size(1) / 2;
  for (const at::Tensor& rows : matrix.split(kRowsAtOnce))
    rows.narrow(1, half, half).copy_(rows.narrow(1, 0, half).flip(1).mul_(sign));
}

std::set<BufferId> weight_buffers(const Kernel& kernel) {
  std::set<BufferId> buffers;
  for (const Kernel& weight : kernel.weights) {
    for (const BufferId buffer : weight.reads()) buffers.insert(buffer);
  }
  return buffers;
}

}  // namespace

MatmulTrial::MatmulTrial(const Tape& tape, const MatmulOffer& offer, Extents extents, Precision precision)
    : tape_(tape),
      offer_(offer),
      kernel_(offer.kernel),
      device_(tape.buffers[kernel_.matmul.input.buffer].device),
      precision_(precision) {
  std::vector<Alternative> steps;
  steps.reserve(offer.replaced.size());
  for (const Step& step : offer.replaced) steps.push_back({tape.ops[step.op], step.kernel});
  replaced_ = launchers_of(tape, steps, extents);
  for (const BufferId buffer : kernel_.reads()) {
    if (operands_.contains(buffer)) continue;
    const c10::Storage& storage = operands_[buffer] = new_storage(buffer);
    // A constant's integers are mostly amounts to shift by.
    const int64_t mask = tape.buffers[buffer].kind == Buffer::Kind::Constant ? 7 : 255;
    repeat_into(bytes_of(storage, 0, tape.buffers[buffer].bytes).view(at::kByte),
                period_of(++series_).view(at::kInt).bitwise_and(mask));
  }
}

int64_t MatmulTrial::bytes_for(const Tape& tape, const MatmulOffer& offer) {
  constexpr int64_t kForSamples = 16 << 20;
  int64_t bytes = kForSamples;
  for (const Step& step : offer.replaced) {
    for (const BufferId buffer : step.touches(tape)) bytes += tape.buffers[buffer].bytes;
  }
  for (const BufferId buffer : offer.kernel.writes()) bytes += 4 * tape.buffers[buffer].bytes;
  return bytes;
}

c10::Storage MatmulTrial::new_storage(BufferId buffer) {
  const int64_t bytes = tape_.buffers[buffer].bytes;
  TORCH_CHECK(memory_.emplace_back(cuda::allocate_on(current_stream(device_), bytes)),
              "no memory for a matmul's trial");
  return borrow(device_, memory_.back().get(), bytes);
}

// A broadcast element is in it once.
at::Tensor MatmulTrial::tensor(const Access& access, Dims sizes) {
  for (size_t d = 0; d < sizes.size(); ++d) sizes[d] = access.strides[d] == 0 ? 1 : sizes[d];
  View view{.offset = access.offset, .sizes = std::move(sizes), .strides = access.strides};
  set_type(view, scalar_type_of(access.dtype));
  return make_tensor(operands_.at(access.buffer), 0, view);
}

void MatmulTrial::fill(const Access& access, const Dims& sizes, double scale) {
  if (is_integer(access.dtype)) return;
  const at::Tensor target = tensor(access, sizes);
  const at::Tensor period = access.dtype == DType::Bool ? period_of(++series_).gt(0) : period_of(++series_).mul(scale);
  const at::Tensor dense = target.is_contiguous() ? target : at::empty(target.sizes(), target.options());
  repeat_into(dense.view(-1), period);
  if (!dense.is_same(target)) target.copy_(dense);
}

void MatmulTrial::fill(const Kernel& part, double scale) {
  for (const Access& load : part.loads()) fill(load, part.sizes, scale);
}

// What it writes starts as a copy, or else as NaNs.
Frame MatmulTrial::new_frame() {
  Frame frame(tape_, {}, {});
  frame.poison();
  for (const auto& [buffer, storage] : operands_) frame.bind(buffer, storage);
  for (const BufferId buffer : kernel_.writes()) {
    const int64_t bytes = tape_.buffers[buffer].bytes;
    frame.bind(buffer, allocate(device_, bytes));
    const at::Tensor own = frame.bytes(buffer).view(at::kByte);
    operands_.contains(buffer) ? own.copy_(bytes_of(operands_.at(buffer), 0, bytes).view(at::kByte)) : own.fill_(0xff);
  }
  return frame;
}

Launcher MatmulTrial::replaced() const {
  return [this](Frame& frame) {
    for (const Launcher& step : replaced_) step(frame);
  };
}

at::Tensor MatmulTrial::input() { return tensor(kernel_.matmul.input, {kernel_.matmul.rows, kernel_.matmul.depth}); }

at::Tensor MatmulTrial::weight() { return tensor(kernel_.weights[0].nodes[0].access, kernel_.weights[0].sizes); }

// On the host, in float32.
at::Tensor MatmulTrial::first_row_of_replaced() {
  Frame frame = new_frame();
  replaced()(frame);
  return frame.tensor(tape_.ops[offer_.replaced[0].op].results[0])[0].cpu().to(at::kFloat);
}

// The first part adds up to a little more than 1, and the second takes 1 away. Rounding the first leaves nothing.
Matmul MatmulTrial::find_order() {
  Matmul matmul = kernel_.matmul;
  matmul.part = find_part();
  if (matmul.part == 0 || parts_of(matmul) == 1) return matmul;
  input().fill_(1);
  const at::Tensor row = weight()[0].zero_();
  row[0].fill_(1);
  row[1].fill_(0x1p-12);
  row[matmul.part * kSlab].fill_(-1);
  matmul.rounds_parts = first_row_of_replaced()[0].item<float>() == 0;
  return matmul;
}

// Column n adds a large product in the first slab, takes it away in slab n, and then adds 1. That 1 is lost unless
// both are in one part.
int64_t MatmulTrial::find_part() {
  constexpr double kLarge = 1 << 15;
  const Matmul& matmul = kernel_.matmul;
  const int64_t slabs = matmul.depth / kSlab;
  const at::Tensor input = this->input();
  const at::Tensor weight = this->weight();
  fill(kernel_.stages[0], 0);
  weight.zero_();
  input.zero_();
  input.slice(1, 0, {}, kSlab).fill_(kLarge);
  input.slice(1, 16, {}, kSlab).fill_(kLarge);
  input.slice(1, 32, {}, kSlab).fill_(1);
  for (int64_t first = 0; first < slabs; first += weight.size(0)) {
    const int64_t count = std::min(weight.size(0), slabs - first);
    const at::Tensor rows = at::zeros({count, matmul.depth}, at::TensorOptions(at::kCPU).dtype(at::kFloat));
    for (int64_t n = 0; n < count; ++n) {
      float* row = static_cast<float*>(rows.data_ptr()) + n * matmul.depth;
      row[0] = kLarge;
      row[(first + n) * kSlab + 16] = -kLarge;
      row[(first + n) * kSlab + 32] = 1;
    }
    weight.narrow(0, 0, count).copy_(rows);
    const at::Tensor sums = first_row_of_replaced();
    for (int64_t n = 0; n < count; ++n) {
      if (static_cast<const float*>(sums.const_data_ptr())[n] != 1) return first + n;
    }
  }
  return divide_up(matmul.depth, kSlab);
}

bool MatmulTrial::expect(MatmulSamples kind) {
  using enum MatmulSamples;
  if (precision_ != Precision::Exact && kind != Ordinary && kind != Special) return false;
  kind_ = kind;
  const Matmul& matmul = kernel_.matmul;
  const bool is_bf16 = matmul.input.dtype == DType::BF16;
  const double extreme = kind == Tiny ? (is_bf16 ? 0x1p-64 : 0x1p-8) : kind == Huge ? (is_bf16 ? 0x1p63 : 0x1p8) : 1;
  const double of_weights = matmul.unpacks ? 0x1p-7 : extreme / std::sqrt(matmul.depth);
  for (const Kernel& stage : kernel_.stages)
    fill(stage, kind == Cancelling ? 0x1p-20 : kind == Tiny ? extreme * extreme : 1);
  for (const Kernel& weight : kernel_.weights) fill(weight, of_weights);
  fill(matmul.input, {matmul.rows, matmul.depth}, extreme);
  if (kind == Cancelling && !matmul.unpacks) {
    mirror(input(), 1);
    for (const Kernel& weight : kernel_.weights) mirror(tensor(weight.nodes[0].access, weight.sizes), -1);
  }
  if (kind == Special) {
    input()[0][matmul.depth - 1].fill_(INFINITY);
    weight()[0][0].fill_(NAN);
  }
  Frame frame = new_frame();
  replaced()(frame);
  for (const BufferId buffer : kernel_.writes()) expected_[buffer] = frame.bytes(buffer).view(at::kByte);
  return true;
}

// The first rows and columns of a matmul that replaces one op.
at::Tensor MatmulTrial::corner_in_float64() {
  static constexpr int64_t kSide = 512;
  const auto first_rows = [](const at::Tensor& matrix) { return matrix.slice(0, 0, kSide).to(at::kDouble); };
  at::Tensor corner = first_rows(input()).mm(first_rows(weight()).t());
  for (const Access& bias : kernel_.stages[0].loads()) corner.add_(tensor(bias, corner.sizes().vec()));
  return corner;
}

bool MatmulTrial::is_within_error(Frame& frame) {
  for (const Kernel& stage : kernel_.stages) {
    for (const Store& store : stage.stores) {
      const Access& access = store.access;
      View view{access.buffer, access.dtype, 0, 0, access.offset, stage.sizes, access.strides};
      set_type(view, scalar_type_of(access.dtype));
      const at::Tensor ours = frame.tensor(view);
      const at::Tensor eager = make_tensor(expected_.at(access.buffer).storage(), 0, view);
      if (!is_near(ours, eager, kernel_.matmul.input.dtype)) return false;
      if (precision_ != Precision::Strict || kind_ != MatmulSamples::Ordinary || offer_.replaced.size() > 1) continue;
      const at::Tensor exact = corner_in_float64();
      const auto corner = [&](const at::Tensor& all) {
        return all.narrow(0, 0, exact.size(0)).narrow(1, 0, exact.size(1));
      };
      if (!is_as_accurate(corner(ours), corner(eager), exact)) return false;
    }
  }
  return true;
}

bool MatmulTrial::is_met_by(const Launcher& candidate) {
  Frame frame = new_frame();
  candidate(frame);
  if (precision_ != Precision::Exact) return is_within_error(frame);
  return std::ranges::all_of(expected_, [&](const auto& entry) {
    const at::Tensor ours = frame.bytes(entry.first).view(at::kByte);
    if (kind_ != MatmulSamples::Special && kind_ != MatmulSamples::Huge) return same_bits(ours, entry.second);
    const c10::ScalarType type = scalar_type_of(kernel_.matmul.input.dtype);
    return same_but_for_nans(ours.view(type), entry.second.view(type));
  });
}

int64_t MatmulTrial::weight_bytes() const {
  int64_t bytes = 0;
  for (const BufferId buffer : weight_buffers(kernel_)) bytes += tape_.buffers[buffer].bytes;
  return bytes;
}

void MatmulTrial::copy_weights(int64_t copies) {
  timed_ = new_frame();
  weight_copies_.resize(copies);
  for (const BufferId buffer : weight_buffers(kernel_)) {
    weight_copies_[0][buffer] = operands_.at(buffer);
    for (auto& copy : std::span(weight_copies_).subspan(1)) {
      copy[buffer] = new_storage(buffer);
      cuda::copy(memory_.back().get(), operands_.at(buffer).data(), tape_.buffers[buffer].bytes,
                 current_stream(device_));
    }
  }
}

void MatmulTrial::launch(const Launcher& launcher) {
  Frame& frame = timed_.value();
  for (const auto& [buffer, storage] : weight_copies_[launches_++ % weight_copies_.size()]) frame.bind(buffer, storage);
  launcher(frame);
}

}  // namespace respool

#include "core/support/tapes.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cstring>

#include "core/support/plain_reducer.h"
#include "kernels/cpu/interpreter.h"

namespace respool::testing {
namespace {

Kernel make_kernel(const View& result, const std::function<int(KernelBuilder&)>& value) {
  KernelBuilder builder(result.sizes);
  builder.store(result, value(builder));
  return builder.finish();
}

Kernel binary_kernel(Opcode code, const View& result, const View& a, const View& b) {
  return make_kernel(result, [&](KernelBuilder& k) { return k.apply(code, k.load(a), k.load(b)); });
}

Kernel copy_kernel(const View& target, const View& source) {
  return make_kernel(target, [&](KernelBuilder& k) { return k.load(source); });
}

void run_items(const Kernel& kernel, std::vector<char*> addresses, int64_t begin, int64_t end) {
  for (int64_t row = end; !kernel.stages.empty() && row-- > begin;) {
    for (const Kernel& stage : kernel.stages) {
      const int64_t items = cpu_work(stage).items / kernel.numel();
      run_items(stage, addresses, row * items, (row + 1) * items);
    }
  }
  if (!kernel.stages.empty()) return;
  if (runs_on_cpu(kernel)) return run_on_cpu(kernel, addresses, begin, end);

  // One of CUDA's reductions: its values go to a buffer of their own, and each statistic is stored as a constant.
  const int64_t length = kernel.reduction.length;
  const Access dense{static_cast<BufferId>(addresses.size()), DType::F32, -begin * length,
                     contiguous_strides(kernel.sizes)};
  std::vector<float> values((end - begin) * length);
  addresses.push_back(reinterpret_cast<char*>(values.data()));
  run_on_cpu({kernel.sizes, kernel.nodes, {{dense, kernel.stores[0].node}}}, addresses, begin * length, end * length);
  for (int64_t row = begin; row < end; ++row) {
    const std::array<float, 2> statistics = reduce_plainly(kernel.reduction, &values[(row - begin) * length]);
    for (const Store& store : kernel.stores) {
      const Node constant{
          Opcode::Constant, DType::F32, {-1, -1, -1}, std::bit_cast<uint32_t>(statistics[store.statistic])};
      run_on_cpu({kernel.sizes, {constant}, {{store.access, 0}}}, addresses, row * length, row * length + 1);
    }
  }
}

std::optional<Reduction> random_reduction(int64_t choice, Device::Kind device, const Dims& sizes) {
  using Method = Reduction::Method;
  const int64_t length = sizes.back();
  if (length < 2 || length > 512) return std::nullopt;
  if (device == Device::Kind::Cpu) return Reduction{Method::CascadeSum, length, 4};
  if (choice == 0) return cuda_sum_order(product(sizes) / length, length, 4);
  return choice == 1 ? cuda_softmax_order(Method::Max, length) : cuda_layer_norm_order(length);
}

}  // namespace

View transposed(View view, size_t a, size_t b) {
  std::swap(view.sizes[a], view.sizes[b]);
  std::swap(view.strides[a], view.strides[b]);
  return view;
}

View sliced(View view, size_t dim, int64_t begin, int64_t end, int64_t step) {
  view.offset += begin * view.strides[dim];
  view.sizes[dim] = (end - begin + step - 1) / step;
  view.strides[dim] *= step;
  return view;
}

View reshaped(View view, const Dims& sizes) {
  view.sizes = sizes;
  view.strides = contiguous_strides(sizes);
  return view;
}

View TapeMaker::buffer(const Dims& sizes, Buffer::Kind kind) {
  tape.buffers.push_back({kind, device_, product(sizes) * 4});
  return {static_cast<BufferId>(tape.buffers.size()) - 1, DType::F32, 0, 4, 0, sizes, contiguous_strides(sizes)};
}

void TapeMaker::add(const std::string& name, std::vector<View> args, const View& result, bool in_place,
                    std::vector<Kernel> kernels) {
  Op op{name, std::make_shared<NamedCall>(), std::move(args), {}, {in_place ? View{} : result}, {}, {}};
  if (in_place) op.written = {0};
  tape.ops.push_back(std::move(op));
  lowerings.push_back(std::move(kernels));
}

View TapeMaker::binary(Opcode code, const View& a, const View& b) {
  View result = empty(a.sizes);
  add("binary" + std::to_string(static_cast<int>(code)), {a, b}, result, false, {binary_kernel(code, result, a, b)});
  return result;
}

void TapeMaker::update(Opcode code, const View& target, const View& b) {
  add("update", {target, b}, target, true, {binary_kernel(code, target, target, b)});
}

View TapeMaker::negate(const View& a) {
  View result = empty(a.sizes);
  add("neg", {a}, result, false,
      {make_kernel(result, [&](KernelBuilder& k) { return k.apply(Opcode::Neg, k.load(a)); })});
  return result;
}

void TapeMaker::copy(const View& target, const View& source) {
  add("copy_", {target, source}, target, true, {copy_kernel(target, source)});
}

View TapeMaker::concatenate(const std::vector<View>& parts, size_t dim) {
  Dims sizes = parts[0].sizes;
  sizes[dim] = 0;
  for (const View& part : parts) sizes[dim] += part.sizes[dim];
  View result = empty(sizes);
  std::vector<Kernel> kernels;
  int64_t at = 0;
  for (const View& part : parts) {
    kernels.push_back(copy_kernel(sliced(result, dim, at, at + part.sizes[dim]), part));
    at += part.sizes[dim];
  }
  add("cat", parts, result, false, std::move(kernels));
  return result;
}

View TapeMaker::constant(const Dims& sizes, double value) {
  View result = empty(sizes);
  add("full", {}, result, false,
      {make_kernel(result, [&](KernelBuilder& k) { return k.constant(value, DType::F32); })});
  return result;
}

View TapeMaker::normalize(const View& a, const Reduction& reduction) {
  Dims per_row = a.sizes;
  per_row.back() = 1;
  const bool has_moments =
      reduction.method >= Reduction::Method::LayerMoments && reduction.method <= Reduction::Method::GroupMoments;
  std::vector<View> statistics = {empty(per_row)};
  if (has_moments) statistics.push_back(empty(per_row));
  const View shift = empty(per_row);
  View result = empty(a.sizes);
  KernelBuilder builder(a.sizes);
  builder.reduce(reduction, builder.load(a), statistics);
  add("normalize", {a}, result, false,
      {builder.finish(), binary_kernel(Opcode::Add, shift, statistics[0], statistics.back()),
       binary_kernel(Opcode::Sub, result, a, shift)});
  return result;
}

View TapeMaker::opaque(const View& a, Traits traits, const std::string& name) {
  View result = empty(a.sizes);
  add(name, {a}, result, false, {});
  tape.ops.back().traits = traits;
  return result;
}

TapeMaker random_tape(unsigned seed, Device::Kind device, int64_t rows, bool with_norms) {
  std::mt19937 random(seed);
  const auto below = [&](auto limit) { return static_cast<int64_t>(random() % limit); };
  TapeMaker maker(device);
  std::vector<View> values = {maker.input({rows, 4, 8}), maker.input({rows, 4, 8}), maker.input({4, 8, rows})};
  const auto pick = [&] {
    View view = values[values.size() - 1 - below(std::min<size_t>(values.size(), 4))];
    const size_t dim = below(3);
    const int64_t size = view.sizes[dim];
    const int64_t choice = below(8);
    if (choice == 0) return transposed(view, dim, (dim + 1) % 3);
    if (choice == 1 && size > 1) return below(2) ? sliced(view, dim, 0, size / 2) : sliced(view, dim, size / 2, size);
    if (choice == 2 && size > 1) return sliced(view, dim, below(2), size, 2);
    if (choice == 3 && view.strides == contiguous_strides(view.sizes)) {
      return reshaped(view, {view.sizes[2], view.sizes[0], view.sizes[1]});
    }
    return view;
  };
  // A second operand, cut or broadcast to fit.
  const auto fitting = [&](const Dims& sizes) {
    View view = pick();
    for (size_t d = 0; d < 3; ++d) {
      const int64_t length = view.sizes[d] >= sizes[d] ? sizes[d] : 1;
      const int64_t begin = below(2) ? 0 : view.sizes[d] - length;
      view = sliced(view, d, begin, begin + length);
    }
    return view;
  };
  for (int i = 0; i < 14; ++i) {
    const View a = pick();
    const View b = fitting(a.sizes);
    const Opcode code = below(2) ? Opcode::Add : Opcode::Sub;
    const int64_t choice = below(with_norms ? 12 : 10);
    if (choice == 0) {
      values.push_back(maker.opaque(a));
    } else if (choice == 1 && a.buffer != b.buffer) {
      maker.update(code, a, b);
    } else if (choice == 2 && a.buffer != b.buffer) {
      maker.copy(a, b);
    } else if (const auto reduction = choice >= 10 ? random_reduction(below(3), device, a.sizes) : std::nullopt) {
      values.push_back(maker.normalize(a, *reduction));
    } else if (choice <= 4 && a.numel() <= rows * 64) {
      values.push_back(maker.concatenate({maker.negate(a), b.sizes == a.sizes ? b : a}, below(3)));
    } else {
      values.push_back(maker.binary(code, a, b));
    }
  }
  maker.output(values.back());
  maker.output(values[below(values.size())]);
  return maker;
}

Memory::Memory(const Tape& tape) {
  std::minstd_rand random(1);  // NOLINT(cert-msc51-cpp)
  for (const Buffer& buffer : tape.buffers) {
    // Room for the wide loads that may reach to the next multiple of 16 bytes.
    std::vector<float>& values = buffers.emplace_back(buffer.bytes / 4 + 4, -777.0F);
    if (buffer.is_external())
      std::generate(values.begin(), values.end(), [&] { return static_cast<float>(random() % 9973) / 7; });
    addresses.push_back(reinterpret_cast<char*>(values.data()));
  }
}

void Memory::run(const Tape& tape, const Step& step) {
  const Op& op = tape.ops[step.op];
  if (step.kernel) return run_items(*step.kernel, addresses, 0, cpu_work(*step.kernel).items);
  const Kernel kernel = make_kernel(op.results[0], [&](KernelBuilder& k) {
    return k.apply(Opcode::Add, k.load(op.args[0]), k.constant(1, DType::F32));
  });
  run_on_cpu(kernel, addresses, 0, kernel.numel());
}

void Memory::run_unfused(const TapeMaker& maker) {
  for (int op = 0; op < std::ssize(maker.tape.ops); ++op) {
    if (maker.lowerings[op].empty()) run(maker.tape, {op, std::nullopt});
    for (const Kernel& kernel : maker.lowerings[op]) run(maker.tape, {op, kernel});
  }
}

std::vector<BufferId> differences(const Tape& tape, const Memory& a, const Memory& b) {
  std::vector<BufferId> found;
  for (BufferId id = 0; id < std::ssize(tape.buffers); ++id) {
    const Buffer& buffer = tape.buffers[id];
    if (buffer.outlives_call() && std::memcmp(a.addresses[id], b.addresses[id], buffer.bytes) != 0) found.push_back(id);
  }
  return found;
}

// Runs the steps. An op that went back to ATen is run by its own lowering, on the buffers that it now names.
Memory run_steps(const TapeMaker& maker, const Tape& tape, const std::vector<Step>& steps) {
  Memory memory(tape);
  for (const Step& step : steps) {
    if (step.kernel || maker.lowerings[step.op].empty()) {
      memory.run(tape, step);
      continue;
    }
    for (Kernel kernel : maker.lowerings[step.op]) {
      kernel.for_each_access([&](Access& access) {
        const std::vector<View>& recorded = maker.tape.ops[step.op].args;
        const auto arg =
            std::find_if(recorded.begin(), recorded.end(), [&](const View& v) { return v.buffer == access.buffer; });
        if (arg != recorded.end()) access.buffer = tape.ops[step.op].args[arg - recorded.begin()].buffer;
      });
      memory.run(tape, {step.op, kernel});
    }
  }
  return memory;
}

std::vector<Step> checked(const TapeMaker& maker) {
  Tape tape = maker.tape;
  std::vector<Step> steps = maker.fused();
  overwrite_dead_inputs(tape, steps);
  Memory expected(tape);
  expected.run_unfused(maker);
  EXPECT_THAT(differences(tape, expected, run_steps(maker, tape, steps)), ::testing::IsEmpty());
  return steps;
}

size_t count_kernels(const std::vector<Step>& steps) {
  return std::count_if(steps.begin(), steps.end(), [](const Step& step) { return step.kernel.has_value(); });
}

}  // namespace respool::testing

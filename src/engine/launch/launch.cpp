#include "engine/launch/launch.h"

#include <ATen/TensorIterator.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <map>

#include "base/add_once.h"
#include "cuda/kernel_cache.h"
#include "engine/aten/aten_call.h"
#include "engine/aten/collectives.h"
#include "engine/aten/tensors.h"
#include "kernels/cpu/interpreter.h"

namespace respool {
namespace {

constexpr int64_t kElementsPerTask = 1 << 14;

bool has_layout(const at::Tensor& tensor, const View& view, const Buffer& buffer) {
  return tensor.defined() && tensor.sizes() == c10::IntArrayRef(view.sizes) &&
         tensor.strides() == c10::IntArrayRef(view.strides) && tensor.storage_offset() == view.offset &&
         tensor.scalar_type() == torch_type(view) && static_cast<int64_t>(tensor.storage().nbytes()) >= buffer.bytes;
}

// at::parallel_for is a template that would need torch's own OpenMP at compile time. An iterator over one byte
// a task reaches the same threads through torch's library.
void for_each_task(int64_t tasks, c10::function_ref<void(int64_t begin, int64_t end)> body) {
  const at::Tensor marks = bytes_of(allocate({}, tasks), 0, tasks).view(at::kByte);
  const auto* first = static_cast<const char*>(marks.const_data_ptr());
  const auto loop = [&](char** data, const int64_t*, int64_t count, int64_t) {
    body(data[0] - first, data[0] - first + count);
  };
  at::TensorIteratorConfig().add_const_input(marks).build().for_each(at::TensorIterator::loop2d_t(loop), 1);
}

// A dry run must not communicate. Without a log its outputs repeat what it sends, so that they still depend on that.
bool pretend_collective(const Op& op, Frame& frame) {
  std::vector<at::Tensor> sent;
  std::vector<at::Tensor> outputs;
  for (const int arg : sent_args(op)) sent.push_back(frame.tensor(op.args[arg]));
  for (const int arg : op.written) outputs.push_back(frame.tensor(op.args[arg]));
  for (const View& view : op.written.empty() ? std::span(op.results) : std::span<const View>())
    outputs.push_back(frame.tensor(view));
  if (CollectiveLog* log = frame.collective_log()) return log->repeat(sent, outputs);
  for (const at::Tensor& output : outputs) {
    const at::Tensor values = sent[0].numel() > 0 ? sent[0].flatten() : output.new_zeros({1});
    const int64_t count = output.numel();
    output.copy_(values.repeat({divide_up(count, values.numel())}).narrow(0, 0, count).view(output.sizes()));
  }
  return true;
}

}  // namespace

bool run_op(const Op& op, Frame& frame) {
  if (op.traits.collective && frame.is_private()) return pretend_collective(op, frame);
  const AtenCall& call = aten_call(op);
  c10::SmallVector<at::Tensor, 4> tensors;
  torch::jit::Stack values;
  const torch::jit::Stack results = call.invoke([&](int arg) { return frame.tensor(op.args[arg]); });
  if (op.traits.collective) wait_for_collective(results);
  split_results(results, tensors, values);
  if (tensors.size() != op.results.size() ||
      !std::equal(values.begin(), values.end(), call.values.begin(), call.values.end(), same_value) ||
      (call.contents.defined() && !same_bits(tensors[0], call.contents))) {
    return false;
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    const View& view = op.results[i];
    if (view.buffer < 0) continue;
    if (!has_layout(tensors[i], view, frame.tape().buffers[view.buffer])) return false;
    frame.take_result(view.buffer, tensors[i].storage());
  }
  return true;
}

std::vector<ReadyKernel> ReadyKernel::prepare(const std::vector<const Kernel*>& kernels,
                                              std::span<const Buffer> buffers, Extents extents) {
  std::vector<ReadyKernel> ready(kernels.size());
  std::map<int, std::vector<ReadyKernel*>> by_gpu;
  for (size_t i = 0; i < kernels.size(); ++i) {
    ReadyKernel& kernel = ready[i];
    kernel.device_ = buffers[kernels[i]->writes()[0]].device;
    if (kernel.device_.is_cuda()) {
      kernel.cuda_ = generate_cuda(*kernels[i], buffers, extents);
      by_gpu[kernel.device_.index].push_back(&kernel);
      continue;
    }
    kernel.cpu_ = *kernels[i];
    std::vector<BufferId>& used = kernel.cpu_buffers_;
    kernel.cpu_.for_each_access([&](Access& access) {
      add_once(used, access.buffer);
      access.buffer = static_cast<BufferId>(std::find(used.begin(), used.end(), access.buffer) - used.begin());
    });
  }
  for (const auto& [index, group] : by_gpu) {
    const c10::DeviceGuard guard(torch_device(group[0]->device_));
    std::vector<std::string> sources;
    for (ReadyKernel* kernel : group) sources.push_back(std::move(kernel->cuda_.source));
    const auto modules = cuda::load_kernels(sources, index);
    cuda::use_device(index);
    const bool early = cuda::can_launch_early(index);
    for (size_t i = 0; i < group.size(); ++i) {
      group[i]->module_ = modules[i];
      group[i]->early_ = early;
      if (const unsigned bytes = group[i]->cuda_.shared_bytes) cuda::allow_shared_bytes(modules[i]->function, bytes);
    }
  }
  return ready;
}

void ReadyKernel::run(Frame& frame, Overlap overlap) const {
  device_.is_cuda() ? run_cuda(frame, overlap) : run_cpu(frame);
}

void ReadyKernel::run_cpu(Frame& frame) const {
  c10::SmallVector<char*, 16> addresses;
  for (BufferId buffer : cpu_buffers_) addresses.push_back(frame.address(buffer));
  const std::span<char* const> table(addresses.data(), addresses.size());
  const CpuWork work = cpu_work(cpu_);
  const int64_t items = std::max<int64_t>(1, kElementsPerTask / work.elements_per_item);  // a task
  if (work.items < 2 * items) return run_on_cpu(cpu_, table, 0, work.items);
  for_each_task((work.items + items - 1) / items, [&](int64_t begin, int64_t end) {
    run_on_cpu(cpu_, table, begin * items, std::min(work.items, end * items));
  });
}

void ReadyKernel::run_cuda(Frame& frame, Overlap overlap) const {
  const c10::DeviceGuard guard(torch_device(device_));
  cuda::use_device(device_.index);
  const auto address = [&](const CudaKernel::Pointer& pointer) {
    return frame.address(pointer.buffer) + pointer.byte_offset;
  };
  std::vector<cuda::TensorMap> matrices;
  for (const auto& [start, shape] : cuda_.matrices) {
    const cuda::TensorMap plain{{reinterpret_cast<uint64_t>(address(start)), static_cast<uint64_t>(shape.rows),
                                 static_cast<uint64_t>(shape.row_bytes)}};
    matrices.push_back(cuda_.has_tensor_maps ? cuda::map_matrix(address(start), shape) : plain);
  }
  c10::SmallVector<uint64_t, 16> values;
  for (const CudaKernel::Pointer& pointer : cuda_.pointers)
    values.push_back(reinterpret_cast<uint64_t>(address(pointer)));
  values.append(cuda_.constants.begin(), cuda_.constants.end());
  values.back() = overlap.leads;
  c10::SmallVector<void*, 16> parameters;
  for (cuda::TensorMap& matrix : matrices) parameters.push_back(&matrix);
  for (uint64_t& value : values) parameters.push_back(&value);
  cuda::launch(*module_, cuda_.blocks, cuda_.threads, cuda_.shared_bytes, current_stream(device_), parameters.data(),
               early_ && overlap.follows);
}

}  // namespace respool

#include "engine/aten/collectives.h"

#include <algorithm>

#include "base/names.h"
#include "engine/aten/tensor_arguments.h"
#include "engine/aten/tensors.h"

namespace respool {
namespace {

constexpr const char* kWaitForCollective = "_c10d_functional::wait_tensor";

std::vector<at::Tensor> clones_of(std::span<const at::Tensor> tensors) {
  std::vector<at::Tensor> clones(tensors.size());
  std::ranges::transform(tensors, clones.begin(), [](const at::Tensor& tensor) { return tensor.detach().clone(); });
  return clones;
}

}  // namespace

bool is_collective(const c10::OperatorHandle& handle) {
  return starts_with_one_of(handle.operator_name().name,
                            {"respool_steps::collective", "_c10d_functional::all_", "_c10d_functional::reduce_scatter_",
                             "_c10d_functional::broadcast"});
}

bool is_wait_for_collective(const c10::OperatorHandle& handle) {
  return handle.operator_name().name == kWaitForCollective;
}

void wait_for_collective(c10::ArrayRef<c10::IValue> results) {
  for (const c10::IValue& result : results) {
    for_each_dense_tensor(result, [](const at::Tensor& tensor) {
      torch::jit::Stack stack = {tensor};
      c10::Dispatcher::singleton().findSchemaOrThrow(kWaitForCollective, "").callBoxed(stack);
    });
  }
}

std::vector<int> sent_args(const Op& op) {
  std::vector<int> sent;
  for (int arg = 0; arg < std::ssize(op.args); ++arg) {
    if (op.written.size() == op.args.size() || std::ranges::count(op.written, arg) == 0) sent.push_back(arg);
  }
  return sent;
}

void CollectiveLog::begin(std::span<const at::Tensor> sent) { entries_.push_back({clones_of(sent), {}}); }

void CollectiveLog::end(std::span<const at::Tensor> outputs) { entries_.back().outputs = clones_of(outputs); }

bool CollectiveLog::repeat(std::span<const at::Tensor> sent, std::span<const at::Tensor> outputs) {
  if (repeated_ == entries_.size()) return false;
  const Entry entry = std::move(entries_[repeated_++]);
  if (!all_same_bits(sent, entry.sent) || outputs.size() != entry.outputs.size()) return false;
  for (size_t i = 0; i < outputs.size(); ++i) outputs[i].copy_(entry.outputs[i]);
  return true;
}

void CollectiveWatch::begin(const Op& op, std::span<const at::Tensor> tensors) {
  if (!log_) return;
  std::vector<at::Tensor> sent;
  for (const int arg : sent_args(op)) sent.push_back(tensors[arg]);
  log_->begin(sent);
}

void CollectiveWatch::started(const Op& op, std::span<const at::Tensor> tensors, c10::ArrayRef<c10::IValue> results) {
  site_ = op.site;
  for (const int arg : op.written) outputs_.push_back(tensors[arg]);
  for (const c10::IValue& result : results) {  // a blocking collective has none
    for_each_dense_tensor(result, [&](const at::Tensor& tensor) {
      awaited_.push_back(tensor.storage());
      if (op.written.empty()) outputs_.push_back(tensor);
    });
  }
  finish_if_waited();
}

void CollectiveWatch::waited(const at::Tensor& tensor) {
  if (std::erase_if(awaited_, [&](const c10::Storage& storage) { return storage.is_alias_of(tensor.storage()); }) > 0)
    finish_if_waited();
}

void CollectiveWatch::finish_if_waited() {
  if (!awaited_.empty()) return;
  if (log_) log_->end(outputs_);
  outputs_.clear();
}

}  // namespace respool

#include "libtorch/function_plan.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <set>

#include "engine/aten/tensors.h"

namespace respool {
namespace {

bool same_results(const Tensors& ours, const Tensors& theirs) {
  const c10::NoGradGuard no_grad;
  return std::ranges::equal(ours, theirs, [](const at::Tensor& a, const at::Tensor& b) {
    if (!a.defined() || !b.defined()) return a.defined() == b.defined();
    return a.options().type_equal(b.options()) && a.sizes() == b.sizes() && a.strides() == b.strides() &&
           same_bits(a, b);
  });
}

// Tensors and generators that no guard leads to could be exchanged unnoticed.
void check_guarded(const Recording& recording, const Tensors& state) {
  std::set<const c10::StorageImpl*> storages;
  for (const at::Tensor& tensor : state) {
    if (tensor.defined()) storages.insert(tensor.storage().unsafeGetStorageImpl());
  }
  for (size_t b = 0; b < recording.sources.size(); ++b) {
    if (recording.tape.buffers[b].kind == Buffer::Kind::State &&
        !storages.contains(recording.sources[b].state._unsafe_get_target())) {
      throw FallbackReason{"it uses a tensor that is neither an argument nor in its guards' state", "", {}};
    }
  }
  if (!recording.given_generators.empty()) throw FallbackReason{"it draws from a generator of its own", "", {}};
}

// Autograd finds out from these counters that a tensor which it saved has been overwritten.
void bump_written(const Program& program, std::span<const Input> inputs, const Tensors& tensors) {
  for (BufferId b : program.changed_buffers()) {
    const c10::StorageImpl* written = b < std::ssize(inputs) ? inputs[b].storage.unsafeGetStorageImpl()
                                                             : program.sources()[b].state._unsafe_get_target();
    for (const at::Tensor& tensor : tensors) {
      if (tensor.defined() && !tensor.is_inference() && tensor.storage().unsafeGetStorageImpl() == written) {
        tensor.unsafeGetTensorImpl()->bump_version();
      }
    }
  }
}

}  // namespace

FunctionPlan::Results FunctionPlan::finish_recording(FunctionCall& call, Recorder& recorder) {
  Results results;
  for (const at::Tensor& result : call.results)
    results.push_back(result.defined() ? recorder.add_output(result) : std::nullopt);
  if (const auto& fallback_reason = recorder.fallback_reason()) throw FallbackReason(*fallback_reason);
  call.check_unchanged();
  check_guarded(recorder.recording(), call.state);
  return results;
}

FunctionPlan::FunctionPlan(FunctionCall& call, Recorder& recorder, Results results, std::shared_ptr<MemoryPools> pools)
    : key_(call.key()), results_(std::move(results)) {
  compile(call, recorder.take(), recorder.op_count(), {.pools = std::move(pools)});
}

Tensors FunctionPlan::results_in(Frame& frame) const {
  Tensors tensors;
  tensors.reserve(results_.size());
  for (const auto& output : results_)
    tensors.push_back(output ? frame.tensor(program().outputs()[*output]) : at::Tensor());
  return tensors;
}

Outcome FunctionPlan::replay(FunctionCall& call) {
  bump_written(program(), call.inputs, call.arguments);
  bump_written(program(), call.inputs, call.state);
  return run(call, [&](Frame& frame) { call.results = results_in(frame); });
}

Verdict FunctionPlan::verify(FunctionCall& call) {
  return CachedPlan::verify(call, [&](Frame& frame) {
    call.check_unchanged();
    return same_results(results_in(frame), call.results);
  });
}

}  // namespace respool

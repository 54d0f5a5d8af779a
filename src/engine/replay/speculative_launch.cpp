#include "engine/replay/speculative_launch.h"

#include <algorithm>

#include "base/names.h"
#include "engine/aten/aten_call.h"
#include "engine/aten/tensors.h"
#include "engine/weights/paged_storage.h"

namespace respool {
namespace {

// An integer may be an index, and a bad one ends the CUDA context.
bool is_harmless(const Step& step, const Tape& tape) {
  if (step.on_host) return false;
  if (step.kernel) return true;
  const Op& op = tape.ops[step.op];
  if (op.traits.may_raise) return false;
  return op.traits.pointwise || is_one_of(op.name, {"_to_copy", "copy_", "clone", "cat"}) ||
         std::ranges::all_of(op.args, [&](const View& view) {
           return is_float(view.dtype) || tape.buffers[view.buffer].kind == Buffer::Kind::Constant;
         });
}

}  // namespace

std::optional<SpeculativeLaunch> SpeculativeLaunch::of(const Program& program) {
  const Tape& tape = program.plan().tape;
  if (!program.changed_buffers().empty() || program.has_cached_casts() ||
      !std::ranges::all_of(program.plan().steps, [&](const Step& step) { return is_harmless(step, tape); })) {
    return std::nullopt;
  }
  SpeculativeLaunch start;
  for (size_t b = 0; b < program.sources().size(); ++b) {
    if (tape.buffers[b].kind != Buffer::Kind::State || tape.buffers[b].bytes == 0) continue;
    const ExternalBuffer& source = program.sources()[b];
    if (paged_weight(source)) return std::nullopt;
    start.weights_.push_back({source.state._unsafe_get_target(), source.address, tape.buffers[b].bytes});
  }
  std::ranges::sort(start.weights_, std::less(), &Weight::storage);
  return start;
}

bool SpeculativeLaunch::weights_are_in_place() const {
  constexpr size_t kAhead = 24;
  for (size_t i = 0; i < weights_.size(); ++i) {
    if (i + kAhead < weights_.size()) {
      const c10::DataPtr* ahead = &pointer_of(*weights_[i + kAhead].storage);
      __builtin_prefetch(ahead);
      __builtin_prefetch(ahead + 1);  // the size follows
    }
    const auto& [storage, address, bytes] = weights_[i];
    if (address_of(*storage) != address || std::cmp_less(storage->nbytes(), bytes)) return false;
  }
  return true;
}

}  // namespace respool

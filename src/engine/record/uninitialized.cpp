#include "engine/record/uninitialized.h"

#include <algorithm>

#include "base/names.h"
#include "engine/aten/op_rules.h"

namespace respool {

bool UninitializedBuffers::note(const Op& op) {
  for (BufferId buffer : op.writes()) unwritten_.erase(buffer);
  const std::string_view name = base_name(aten_call(op).handle);
  if (name.ends_with("_like") || name.starts_with("new_")) return false;  // these read only the layout
  // With a `beta` of 0, a matmul ignores the tensor that it would add, which is its first.
  const c10::IValue* beta = argument(aten_call(op).handle, aten_call(op).arguments, "beta");
  const bool skips_first = is_one_of(name, {"addmm", "baddbmm", "addbmm", "addmv"}) && beta->isScalar() &&
                           beta->toScalar().equal(0) && op.args.size() == aten_call(op).holes.size();
  return std::any_of(op.args.begin() + skips_first, op.args.end(),
                     [&](const View& arg) { return arg.numel() > 0 && unwritten_.contains(arg.buffer); });
}

bool UninitializedBuffers::leave(const c10::OperatorHandle& handle, std::span<const BufferId> results) const {
  const bool fills_argument = handle.schema().is_mutable() && !handle.hasTag(at::Tag::inplace_view);
  const auto lacks_values = [&](BufferId b) { return (fills_argument || b >= first_) && unwritten_.contains(b); };
  return !only_allocates(handle) && std::ranges::any_of(results, lacks_values);
}

}  // namespace respool

#include "engine/blank_buffers.h"

#include <algorithm>

#include "engine/op_rules.h"

namespace respool {

bool BlankBuffers::note(const Op& op) {
  for (BufferId buffer : op.writes()) blank_.erase(buffer);
  const std::string_view name = base_name(aten_call(op).handle);
  if (name.ends_with("_like") || name.starts_with("new_")) return false;  // these read only the layout
  return std::ranges::any_of(op.args, [&](const View& arg) { return arg.numel() > 0 && blank_.contains(arg.buffer); });
}

bool BlankBuffers::leave(const c10::OperatorHandle& handle, std::span<const BufferId> results) const {
  const bool fills_argument = handle.schema().is_mutable() && !handle.hasTag(at::Tag::inplace_view);
  const auto lacks_values = [&](BufferId b) { return (fills_argument || b >= first_) && blank_.contains(b); };
  return !only_allocates(handle) && std::ranges::any_of(results, lacks_values);
}

}  // namespace respool

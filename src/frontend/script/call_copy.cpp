#include "frontend/script/call_copy.h"

#include <algorithm>

#include "frontend/effects/object_copier.h"
#include "frontend/effects/tracked_log.h"

namespace respool {
namespace {

PyObject* original_of(PyObject* object) {
  return is_tracked(object) ? value_of_tracked(object) : original_of_log(object);
}

}  // namespace

CallCopy::CallCopy(const RecordedCall& call, const Snapshot& state, TrackedNumbers& numbers)
    : original_(call.before.arguments()), logs_(original_.logs.begin(), original_.logs.end()) {
  const auto must_stay = [&](PyObject* object) {
    return state.index_of(object) >= 0 || state.knows_id_of(object) || call.tracer.has_identified(object);
  };
  const auto track = [&](PyObject* number) { return numbers.make(number, -1); };
  ObjectCopier copier(call.before, must_stay, track);
  std::vector<py::object> positional;
  for (PyObject* argument : items_of(call.given.args)) positional.push_back(copier.copy(argument));
  args_ = make_sequence(&PyTuple_Type, positional);
  if (call.given.kwargs) {
    kwargs_ = py::dict();
    for (const auto& [name, value] : py::reinterpret_borrow<py::dict>(call.given.kwargs))
      kwargs_[name] = copier.copy(value.ptr());
  }
  if (call.given.carried) carried_ = copier.copy(call.given.carried);

  structure_ = call.flatten(objects(), {FlatArguments::Detail::Structure, logs_, original_of});
  const auto is_shared = [](PyObject* log) { return original_of_log(log) == log; };
  if (structure_.signature != original_.signature || !are_of_copies(call.edits) ||
      std::ranges::any_of(structure_.logs, is_shared) || (carried_ && carried_.ptr() == call.given.carried)) {
    throw FallbackReason{"it cannot run again on copies of its arguments, as where the model also holds one", "", {}};
  }
  std::ranges::transform(structure_.objects, std::back_inserter(kept_), borrowed);
  before_.emplace(structure_);
}

bool CallCopy::are_of_copies(std::span<const Edit> edits) const {
  return std::ranges::none_of(
      edits, [&](const Edit& edit) { return structure_.objects[edit.object] == original_.objects[edit.object]; });
}

bool CallCopy::has_read_a_log() const { return std::ranges::any_of(structure_.logs, was_log_read); }

std::optional<std::vector<Edit>> CallCopy::edits() const {
  std::optional<std::vector<Edit>> edits = before_->edits();
  return edits && are_of_copies(*edits) ? edits : std::nullopt;
}

}  // namespace respool

#include "frontend/region/state_guards.h"

#include "engine/weights/paged_storage.h"
#include "frontend/budget/model_budget.h"

namespace respool {
namespace {

void check_paged_weights(const Recording& recording, const DeviceBudget* device_budget) {
  for (const ExternalBuffer& source : recording.sources) {
    const std::shared_ptr<PagedWeight> weight = paged_weight(source);
    if (!weight || &weight->device_budget() == device_budget) continue;
    throw FallbackReason{
        "it uses weights that are under another model's budget",
        Advice::for_program(
            "That model replays on its own. To replay both as one, give the budget to a module that holds both."),
        source.first_use};
  }
  for (const View& output : recording.outputs) {
    if (paged_weight(recording.sources[output.buffer]))
      throw FallbackReason{"it returns a weight under a budget", "", {}};
  }
  for (const Op& op : recording.tape.ops) {
    for (BufferId b : op.writes()) {
      if (paged_weight(recording.sources[b])) throw FallbackReason{"it writes to a weight under a budget", "", op.site};
    }
  }
}

}  // namespace

StateGuards::StateGuards(std::shared_ptr<Snapshot> state, const FlatArguments& arguments,
                         c10::function_ref<bool(PyObject*)> is_identified)
    : state_(std::move(state)) {
  for (const py::object& value : arguments.signature.values) state_->note_ids(value.ptr());
  for (PyObject* number : arguments.numbers) state_->note_ids(number);
  for (PyObject* object : arguments.objects) is_identified_.push_back(is_identified(object));
  relation_ = relation_to_state(arguments);
}

// An argument may be part of the state. The recording cannot tell by which way the code then reached it.
std::vector<int64_t> StateGuards::relation_to_state(const FlatArguments& arguments) const {
  std::vector<int64_t> relation;
  relation.reserve(relation_.size());
  const std::vector<PyObject*>& objects = arguments.objects;
  for (size_t i = 0; i < objects.size(); ++i) {
    const bool by_id = is_identified_[i] || state_->knows_id_of(objects[i]);
    relation.push_back(by_id ? reinterpret_cast<int64_t>(objects[i]) : state_->index_of(objects[i]));
  }
  for (PyObject* tensor : arguments.tensors) append_extras(tensor, state_->extras(), relation);
  return relation;
}

// A tensor or a generator that no guard leads to could be exchanged unnoticed.
void StateGuards::check_covers(const Recording& recording, const Session& session) const {
  if (const auto& fallback_reason = state_->fallback_reason()) throw FallbackReason(*fallback_reason);
  const char* advice = "Keep it on the module, or pass it as an argument.";
  for (size_t b = 0; b < recording.sources.size(); ++b) {
    const ExternalBuffer& source = recording.sources[b];
    if (recording.tape.buffers[b].kind != Buffer::Kind::State || state_->has_storage(source.state._unsafe_get_target()))
      continue;
    throw FallbackReason{"it uses a tensor from where respool cannot look, such as an lru_cache", advice,
                         source.first_use};
  }
  for (const at::Generator& generator : recording.given_generators) {
    if (state_->has_generator(generator.unsafeGetGeneratorImpl())) continue;
    throw FallbackReason{"it draws from a generator that is neither an argument nor on the module", advice, {}};
  }
  check_paged_weights(recording, session.budget ? session.budget->device_budget().get() : nullptr);
  for (const BufferId b : state_->has_buffers() ? written_older_buffers(recording.tape) : std::vector<BufferId>()) {
    // A storage stops being resizable when NumPy gets a view of it.
    const c10::StorageImpl* storage = recording.sources[b].state._unsafe_get_target();
    if (recording.tape.buffers[b].kind != Buffer::Kind::State || storage->resizable()) continue;
    throw FallbackReason{"it writes to a tensor whose memory it can also read as a NumPy array", "", {}};
  }
}

}  // namespace respool

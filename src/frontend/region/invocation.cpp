#include "frontend/region/invocation.h"

#include <algorithm>

#include "engine/aten/modes.h"
#include "frontend/device/default_device.h"
#include "frontend/guards/ambient_state.h"

namespace respool {
namespace {

std::vector<int64_t> modes_of_thread() {
  constexpr size_t kUsualWords = 32;
  std::vector<int64_t> words;
  words.reserve(kUsualWords);
  append_modes(words);
  append_ambient_state(words);
  words.push_back(reinterpret_cast<int64_t>(default_device()));
  for (PyObject* mode : function_modes()) words.push_back(reinterpret_cast<int64_t>(Py_TYPE(mode)));
  return words;
}

std::vector<py::object> values_of_keys(const Session& session) {
  std::vector<py::object> values;
  for (const py::handle key : session.keys) values.push_back(key());
  return values;
}

Signature signature_of_keys(std::span<const py::object> values) {
  FlatArguments flat;
  for (const py::object& value : values) flat.add(value.ptr());
  flat.finish();
  return std::move(flat.signature);
}

bool is_same_input(const Input& a, const Input& b) { return a.storage.is_alias_of(b.storage) && a.base == b.base; }

}  // namespace

// The user's code runs first, so that it cannot change what has been read.
CallKey::CallKey(const Invocation& call, const Session& session, CarriedState& carried, bool ignores_generators)
    : call_(call),
      keys_(values_of_keys(session)),
      carried_(carried.slots()),
      modes_(modes_of_thread()),
      ignores_generators_(ignores_generators) {
  if (!carried_.empty()) carried_values_ = carried_.read();
  if (carried.has_logs()) logs_ = carried.logs(given());
  std::erase(logs_, carried_values_.ptr());  // it may have the address of one that is gone
  arguments_ = flatten(objects(), {FlatArguments::Detail::Exact, logs_});
  kept_.resize(arguments_.objects.size());
  std::ranges::transform(arguments_.objects, kept_.begin(), borrowed);
}

CallKey::CallKey(const Invocation& call) : call_(call), modes_(modes_of_thread()) {
  arguments_ = flatten(objects(), {});
}

std::vector<PyObject*> CallKey::given() const {
  std::vector<PyObject*> all(items_of(call_.args).begin(), items_of(call_.args).end());
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; call_.kwargs && PyDict_Next(call_.kwargs, &position, nullptr, &value);)
    all.push_back(value);
  for (const StateSlot& slot : carried_.slots()) all.push_back(or_absent(slot.get()));
  return all;
}

void CallKey::add_call(FlatArguments& to, const CallObjects& objects, c10::function_ref<void(Label)> after_each) const {
  const std::vector<PyObject*> function_modes = respool::function_modes();
  to.signature.words.insert(to.signature.words.end(),
                            {PyTuple_GET_SIZE(objects.args), objects.kwargs ? PyDict_GET_SIZE(objects.kwargs) : 0,
                             std::ssize(carried_.slots()), std::ssize(function_modes)});
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(objects.args); ++i) {
    to.add_varying(PyTuple_GET_ITEM(objects.args, i));
    after_each([&] { return "argument " + std::to_string(i + 1); });
  }
  PyObject* keyword = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; objects.kwargs && PyDict_Next(objects.kwargs, &position, &keyword, &value);) {
    to.add(keyword);
    to.add_varying(value);
    after_each([&] { return std::string(text_of(keyword)); });
  }
  for (size_t i = 0; i < carried_.slots().size(); ++i) {
    const StateSlot& slot = carried_.slots()[i];
    to.signature.words.insert(to.signature.words.end(),
                              {reinterpret_cast<int64_t>(slot.holder.ptr()), slot.position()});
    to.add(slot.key.ptr());
    to.add_varying(items_of(objects.carried)[i]);
    after_each([&] { return carried_.path(i); });
  }
  if (objects.carried) to.add_container(objects.carried);
  for (PyObject* mode : function_modes) to.add(mode);
  for (const py::object& key : keys_) to.add(key.ptr());
  after_each([] { return std::string("a key"); });
}

FlatArguments CallKey::flatten(const CallObjects& objects, FlatArguments::Options options) const {
  constexpr size_t kUsualWords = 128;
  options.ignores_generators = ignores_generators_;
  FlatArguments made(options);
  made.signature.words.reserve(std::max(kUsualWords, signature().words.size()));
  made.signature.words.assign(modes_.begin(), modes_.end());
  add_call(made, objects, [](Label) {});
  made.finish();
  return made;
}

const FlatArguments& CallKey::structure() const {
  if (structure_) return *structure_;
  structure_ = flatten(objects(), {FlatArguments::Detail::Structure, logs_});
  // Python may have run since the key was made.
  for (const std::vector<PyObject*>* objects : {&structure_->objects, &structure_->numbers}) {
    for (PyObject* object : *objects) kept_.push_back(borrowed(object));
  }
  return *structure_;
}

std::vector<CallKey::Part> CallKey::parts() const {
  std::vector<Part> parts = {{"the modes", {modes_, {}}}};
  FlatArguments seen(
      {.detail = FlatArguments::Detail::Structure, .logs = logs_, .ignores_generators = ignores_generators_});
  bool had_generators = false;
  add_call(seen, objects(), [&](Label label) {
    parts.push_back({label(), std::exchange(seen.signature, {}), seen.has_generators && !had_generators});
    had_generators = seen.has_generators;
  });
  return parts;
}

void CallKey::read_carried() const {
  if (carried_values_) make_edit(carried_values_.ptr(), Edit::Part::Items, carried_.read().ptr());
}

bool CallKey::is_current() const {
  const FlatArguments& old = structure();
  read_carried();
  const FlatArguments now = flatten(objects(), {FlatArguments::Detail::Structure, logs_});
  return now.objects == old.objects && now.signature == old.signature &&
         std::ranges::equal(now.numbers, old.numbers, [](PyObject* a, PyObject* b) { return same_value(a, b); });
}

std::vector<Root> CallKey::roots() const {
  std::vector<Root> roots = {{call_.target, is_module_type(Py_TYPE(call_.target)) ? "self" : "the function"}};
  if (call_.method) roots.push_back({call_.method, "the method"});
  roots.insert(roots.end(), arguments_.roots.begin(), arguments_.roots.end());
  return roots;
}

bool CallKey::has_same_modes(const Session& session) const {
  return (keys_.empty() || signature_of_keys(values_of_keys(session)) == signature_of_keys(keys_)) &&
         modes_of_thread() == modes_;
}

std::optional<FallbackReason> CallKey::change(const Session& session) const {
  if (!has_same_modes(session))
    return FallbackReason{
        "it leaves one of torch's modes changed, or a registered key", "Set that outside the model.", {}};
  read_carried();
  const FlatArguments now = flatten(objects(), {FlatArguments::Detail::Exact, logs_});
  if (now.signature == signature() && now.objects == arguments_.objects &&
      std::ranges::equal(inputs(), now.inputs, is_same_input)) {
    return std::nullopt;
  }
  return FallbackReason{"it changes an object that it is given or keeps, in a way that cannot be replayed",
                        "Keep what changes in attributes, lists and dicts, and leave the layouts of tensors alone.",
                        {}};
}

void CallKey::remember() const {
  if (before_) return;
  before_.emplace(structure());
  FlatArguments seen({FlatArguments::Detail::Structure, logs_});
  std::vector<std::string> of_numbers;
  add_call(seen, objects(), [&](Label label) {
    const std::string& name = names_.emplace_back(seen.objects.size(), label()).second;
    labels_.resize(seen.tensors.size(), name);
    of_numbers.resize(seen.numbers.size(), name);
  });
  // Another thread may have changed the arguments since they were taken apart.
  labels_.resize(structure().tensors.size());
  of_numbers.resize(structure().numbers.size());
  labels_.insert(labels_.end(), of_numbers.begin(), of_numbers.end());
}

std::optional<std::vector<Edit>> CallKey::edits(const Session& session) const {
  if (!has_same_modes(session)) return std::nullopt;
  read_carried();
  return before_->edits();
}

std::string CallKey::name_of(size_t object) const {
  if (structure().objects[object] == carried_values_.ptr()) {
    const auto is_same = [](const py::object& old, PyObject* now) { return old.ptr() == now; };
    const std::vector<py::object>& old = before_->held_by_object(object).items;
    const auto other = std::ranges::mismatch(old, items_of(carried_values_.ptr()), is_same).in1;
    return carried_.path(other == old.end() ? 0 : other - old.begin());
  }
  const auto found = std::ranges::find_if(names_, [&](const auto& name) { return object < name.first; });
  return found == names_.end() ? "an argument" : found->second;
}

}  // namespace respool

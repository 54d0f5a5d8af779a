#include "frontend/guards/arguments.h"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <bit>

#include "engine/aten/tensors.h"
#include "engine/weights/paged_storage.h"
#include "frontend/trace/builtin_rules.h"

namespace respool {
namespace {

constexpr size_t kMaxObjects = 1 << 13;
constexpr int kDeepest = 64;

// What follows in a signature.
enum Tag : int64_t { kAbsent = -100, kFloat, kValue, kRepeat, kIdentity, kObject, kAnyInt, kAnyFloat, kUnread };

bool is_plain_sequence(PyObject* object) {
  return PyTuple_CheckExact(object) || PyList_CheckExact(object) || Py_TYPE(object) == size_type();
}

}  // namespace

bool Signature::operator==(const Signature& other) const {
  return words == other.words &&
         std::equal(values.begin(), values.end(), other.values.begin(), other.values.end(),
                    [](const py::object& a, const py::object& b) { return same_value(a.ptr(), b.ptr()); });
}

int FlatArguments::index_of(PyObject* object) const {
  const auto found = index_.find(object);
  return found == index_.end() ? -1 : found->second;
}

void FlatArguments::add_items(PyObject* dict) { dict ? add_entries(dict, 0, false) : word(0); }

void FlatArguments::add_root(PyObject* object) {
  const auto is_it = [&](const Root& root) { return root.object == object; };
  if (std::none_of(roots.begin(), roots.end(), is_it)) roots.push_back({object, "an argument"});
}

// False if the object's contents are not to be added.
bool FlatArguments::add_identity(PyObject* object, int depth) {
  const auto [entry, is_new] = index_.emplace(object, objects.size());
  if (!is_new) {
    word(kRepeat);
    word(entry->second);
    shares_numbers |= std::ranges::count(with_numbers_, entry->second) > 0;
    return false;
  }
  objects.push_back(object);
  if (objects.size() <= kMaxObjects && depth <= kDeepest) return true;
  fallback_reason = {"its arguments hold too many objects to compare on every call", "", {}};
  return false;
}

void FlatArguments::add_varying(PyObject* object, int depth) {
  if (detail_ == Detail::Exact) return add(object, depth, false);
  if (is_number(object)) {
    word(PyLong_CheckExact(object) ? kAnyInt : kAnyFloat);
    return numbers.push_back(object);
  }
  const bool is_dict = PyDict_CheckExact(object);
  if (!is_dict && !is_plain_sequence(object)) return add(object, depth, false);
  const int index = is_value(object) ? -1 : static_cast<int>(objects.size());
  if (index >= 0 && !add_identity(object, depth)) return;
  // While it is open, it may turn out to hold both numbers and itself.
  const size_t place = with_numbers_.size();
  if (index >= 0) with_numbers_.push_back(index);
  const size_t before = numbers.size();
  word(kObject);
  word(reinterpret_cast<int64_t>(Py_TYPE(object)));
  word(is_dict ? PyDict_GET_SIZE(object) : Py_SIZE(object));
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; is_dict && PyDict_Next(object, &position, &key, &value);) {
    add(key, depth + 1, false);
    add_varying(value, depth + 1);
  }
  for (Py_ssize_t i = 0; !is_dict && i < Py_SIZE(object); ++i)
    add_varying(PySequence_Fast_GET_ITEM(object, i), depth + 1);
  if (index >= 0 && numbers.size() == before) with_numbers_.resize(place);
}

py::object FlatArguments::with_numbers(PyObject* object, c10::function_ref<py::object(PyObject*)> replace,
                                       c10::function_ref<void(PyObject*, int)> on_copy) const {
  if (is_number(object)) return replace(object);
  const int index = index_of(object);
  const bool has_any = index < 0 ? is_plain_sequence(object) : std::ranges::count(with_numbers_, index) > 0;
  if (!has_any) return borrowed(object);
  py::object copy;
  if (PyDict_CheckExact(object)) {
    copy = py::dict();
    for (const auto& [key, value] : py::reinterpret_borrow<py::dict>(object)) {
      copy[key] = with_numbers(value.ptr(), replace, on_copy);
    }
  } else {
    std::vector<py::object> items;
    for (const py::handle item : py::handle(object)) items.push_back(with_numbers(item.ptr(), replace, on_copy));
    copy = make_sequence(Py_TYPE(object), items);
  }
  if (index >= 0) on_copy(copy.ptr(), index);
  return copy;
}

void FlatArguments::add(PyObject* object, int depth, bool in_object) {
  if (!object) return word(kAbsent);
  if (PyFloat_CheckExact(object)) {
    word(kFloat);
    return word(std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(object)));
  }
  if (is_value(object)) {
    word(kValue);
    return signature.values.push_back(borrowed(object));
  }
  if (!add_identity(object, depth)) return;

  const ObjectKind kind = kind_of(object);
  PyTypeObject* type = Py_TYPE(object);
  const bool by_contents = kind == ObjectKind::Tensor || kind == ObjectKind::Tuple || kind == ObjectKind::List ||
                           kind == ObjectKind::Set || kind == ObjectKind::Dict || kind == ObjectKind::Holder ||
                           kind == ObjectKind::Bytes || (kind == ObjectKind::Plain && !is_module_type(type));
  if (!by_contents) {
    word(kIdentity);
    word(reinterpret_cast<int64_t>(object));
    return add_root(object);
  }
  word(kObject);
  word(reinterpret_cast<int64_t>(type));
  if (!(type->tp_flags & Py_TPFLAGS_IMMUTABLETYPE)) add_root(as_object(type));
  add_contents(object, kind, depth + 1, in_object);
  if (!has_attributes(object, kind)) return;
  add_attributes(object, depth + 1);
  for_each_slot(object, [&](const char*, PyObject* value) { add(value, depth + 1, true); });
}

void FlatArguments::add_attributes(PyObject* object, int depth) {
  PyObject* dict = dict_of(object);
  if (!dict || PyDict_GET_SIZE(dict) == 0) return word(0);
  if (!add_identity(dict, depth)) return;
  if (!is_user_dict(object)) return add_entries(dict, depth, true);
  const auto is_opaque = [](const py::handle& item) { return kind_of(item.ptr()) == ObjectKind::Opaque; };
  word(PyDict_GET_SIZE(dict));
  for (const auto& [name, value] : py::reinterpret_borrow<py::dict>(dict)) {
    add(name.ptr(), depth, true);
    if (!PyList_CheckExact(value.ptr()) || Py_SIZE(value.ptr()) == 0 ||
        !std::all_of(value.begin(), value.end(), is_opaque)) {
      add(value.ptr(), depth, true);
      continue;
    }
    word(kUnread);
    unread.push_back({object, borrowed(name.ptr()), Py_TYPE(PyList_GET_ITEM(value.ptr(), 0))->tp_name});
  }
}

void FlatArguments::add_entries(PyObject* dict, int depth, bool in_object) {
  word(PyDict_GET_SIZE(dict));
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value);) {
    add(key, depth, in_object);
    add(value, depth, in_object);
  }
}

void FlatArguments::add_contents(PyObject* object, ObjectKind kind, int depth, bool in_object) {
  if (kind == ObjectKind::Tensor) return add_tensor(object, in_object);
  Reading reading;
  if (kind == ObjectKind::Dict) {
    add_entries(object, depth, in_object);
    if (PyODict_Check(object)) read_part(object, kind, StatePart::Order, {}, {}, reading);
    if (is_defaultdict(object)) read_part(object, kind, StatePart::Contents, {}, {}, reading);
  } else {
    read_part(object, kind, StatePart::Contents, {}, {}, reading);
  }
  if (!reading.readable) {
    fallback_reason = {std::string("an argument is a large ") + Py_TYPE(object)->tp_name, "Pass a tensor.", {}};
  }
  word(std::ssize(reading.words));
  signature.words.insert(signature.words.end(), reading.words.begin(), reading.words.end());
  word(std::ssize(reading.objects));
  for (PyObject* item : reading.objects) {
    if (kind == ObjectKind::Holder && !fallback_reason) fallback_reason = fallback_for(item);
    add(item, depth, in_object);
  }
}

void FlatArguments::add_tensor(PyObject* object, bool in_object) {
  const at::Tensor& tensor = tensor_of(object);
  if (const char* kind = unsupported_kind(tensor)) {
    fallback_reason = {std::string("an argument is ") + kind, "", {}};
    return;
  }
  if (is_paged(tensor)) {
    fallback_reason = {"an argument is a weight under a budget", "", {}};
    return;
  }
  const size_t first = layout_words().size();
  append_layout(object, layout_words());
  // The first two words have all but the sizes and the strides.
  if (detail_ == Detail::Structure) signature.words.insert(signature.words.end(), {layouts[first], layouts[first + 1]});
  tensors.push_back(object);
  grouper_.add(tensor, in_object);
}

}  // namespace respool

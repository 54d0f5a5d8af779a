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
enum Tag : int64_t { kAbsent = -100, kFloat, kValue, kRepeat, kIdentity, kObject };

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
  const auto [entry, is_new] = index_.emplace(object, objects.size());
  if (!is_new) {
    word(kRepeat);
    return word(entry->second);
  }
  objects.push_back(object);
  if (objects.size() > kMaxObjects || depth > kDeepest) {
    fallback_reason = {"its arguments hold too many objects to compare on every call", "", {}};
    return;
  }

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
  PyObject* dict = dict_of(object);
  dict ? add_entries(dict, depth + 1, true) : word(0);
  for_each_slot(object, [&](const char*, PyObject* value) { add(value, depth + 1, true); });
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
  append_layout(object, signature.words);
  tensors.push_back(object);
  grouper_.add(tensor, in_object);
}

}  // namespace respool

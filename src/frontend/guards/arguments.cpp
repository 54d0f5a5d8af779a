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
enum Tag : int64_t {
  kAbsent = -100,
  kFloat,
  kValue,
  kRepeat,
  kIdentity,
  kObject,
  kAnyNumber,
  kAnyGenerator,
  kUnread,
  kLog
};

PyObject* numpy_float_type() {
  static PyObject* const type = object_named("numpy", "float64");
  return type;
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

bool can_be_copied(PyObject* object, ObjectKind kind) {
  const bool is_container = kind == ObjectKind::Tuple || kind == ObjectKind::List || kind == ObjectKind::Dict;
  return (is_container || (kind == ObjectKind::Plain && !is_module_type(Py_TYPE(object)))) &&
         !Py_TYPE(object)->tp_finalize;
}

void FlatArguments::add(PyObject* object) { add(object, {}); }

void FlatArguments::add_varying(PyObject* object) { add(object, {.may_vary = true}); }

void FlatArguments::add_container(PyObject* list) {
  if (add_identity(list, {.may_vary = true})) traits_.back().is_taken_apart = true;
}

void FlatArguments::add_items(PyObject* dict) { dict ? add_entries(dict, {}) : word(0); }

void FlatArguments::add_root(PyObject* object) {
  const auto is_it = [&](const Root& root) { return root.object == object; };
  if (std::none_of(roots.begin(), roots.end(), is_it)) roots.push_back({object, "an argument"});
}

// False if the object's contents are not to be added.
bool FlatArguments::add_identity(PyObject* object, Way way) {
  const auto [entry, is_new] = index_.emplace(object, objects.size());
  if (!is_new) {
    word(kRepeat);
    word(entry->second);
    traits_[entry->second].is_fixed |= !way.may_vary;
    return false;
  }
  objects.push_back(object);
  traits_.push_back({.is_fixed = !way.may_vary});
  if (objects.size() <= kMaxObjects && way.depth <= kDeepest) return true;
  fallback_reason = {"its arguments hold too many objects to compare on every call",
                     Advice::for_arguments("Pass only what it needs, with large data in tensors."),
                     {}};
  return false;
}

// A tuple that is a value, or would be one but for its stand-ins.
bool FlatArguments::is_varying_value(PyObject* object) const {
  if (Py_TYPE(object) == size_type()) return true;
  if (!PyTuple_CheckExact(object)) return false;
  const auto counts = [&](PyObject* item) { return is_value(original(item)) || is_varying_value(item); };
  return options_.stands_for ? std::ranges::all_of(items_of(object), counts) : is_value(object);
}

// False if the object is neither a number nor a tuple of values.
bool FlatArguments::add_varying_value(PyObject* object, Way way) {
  if (PyObject* number = original(object); is_number(number)) {
    signature.words.insert(signature.words.end(), {kAnyNumber, reinterpret_cast<int64_t>(Py_TYPE(number))});
    numbers.push_back(object);
    return true;
  }
  if (!is_varying_value(object)) return false;
  signature.words.insert(signature.words.end(), {kObject, reinterpret_cast<int64_t>(Py_TYPE(object)), Py_SIZE(object)});
  for (PyObject* item : items_of(object)) add(item, way);
  return true;
}

void FlatArguments::add(PyObject* object, Way way) {
  if (!object) return word(kAbsent);
  if (way.may_vary && options_.detail == Detail::Structure && add_varying_value(object, way)) return;
  if (PyFloat_CheckExact(object)) {
    word(kFloat);
    return word(std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(object)));
  }
  // A snapshot that reaches one of NumPy's objects guards its error state.
  if (numpy_object_in(object)) add_root(numpy_float_type());
  if (is_value(object)) {
    word(kValue);
    return signature.values.push_back(borrowed(object));
  }
  if (!add_identity(object, way)) return;
  if (way.may_vary && PyList_CheckExact(original(object)) && std::ranges::count(options_.logs, original(object)) > 0) {
    word(kLog);
    return logs.push_back(object);
  }

  const ObjectKind kind = kind_of(object);
  PyTypeObject* type = Py_TYPE(object);
  has_generators |= kind == ObjectKind::Generator;
  if (kind == ObjectKind::Generator && options_.ignores_generators && native_base(type) == type) {
    word(kAnyGenerator);
    return signature.values.push_back(py::handle(object).attr("device"));
  }
  const bool by_contents = kind == ObjectKind::Tensor || kind == ObjectKind::Tuple || kind == ObjectKind::List ||
                           kind == ObjectKind::Set || kind == ObjectKind::Dict || kind == ObjectKind::Holder ||
                           kind == ObjectKind::Bytes || (kind == ObjectKind::Plain && !is_module_type(type));
  if (!by_contents || (options_.older && options_.older->index_of(object) >= 0)) {
    word(kIdentity);
    word(reinterpret_cast<int64_t>(object));
    return add_root(object);
  }
  traits_.back().is_taken_apart = true;
  word(kObject);
  word(reinterpret_cast<int64_t>(type));
  if (!(type->tp_flags & Py_TPFLAGS_IMMUTABLETYPE)) add_root(as_object(type));
  way = {way.depth + 1, way.in_object, way.may_vary && can_be_copied(object, kind)};
  add_contents(object, kind, way);
  if (!has_attributes(object, kind)) return;
  way.in_object = true;
  add_attributes(object, kind, way);
  for_each_slot(object, [&](const char*, PyObject* value) { add(value, way); });
}

// Most tensors and containers have no attributes, whether or not they have a dict for them.
void FlatArguments::add_attributes(PyObject* object, ObjectKind kind, Way way) {
  PyObject* dict = dict_of(object);
  if (!dict || (PyDict_GET_SIZE(dict) == 0 && kind != ObjectKind::Plain)) return word(0);
  if (!add_identity(dict, way)) return;
  traits_.back().is_taken_apart = true;
  if (!is_user_dict(object)) return add_entries(dict, way);
  const auto is_opaque = [&](const py::handle& item) { return kind_of(original(item.ptr())) == ObjectKind::Opaque; };
  word(PyDict_GET_SIZE(dict));
  for (const auto& [name, value] : py::reinterpret_borrow<py::dict>(dict)) {
    add(name.ptr(), way.fixed());
    if (!PyList_CheckExact(value.ptr()) || Py_SIZE(value.ptr()) == 0 ||
        !std::all_of(value.begin(), value.end(), is_opaque)) {
      add(value.ptr(), way);
      continue;
    }
    word(kUnread);
    unread.push_back({object, borrowed(name.ptr()), Py_TYPE(PyList_GET_ITEM(value.ptr(), 0))->tp_name});
  }
}

void FlatArguments::add_entries(PyObject* dict, Way way) {
  word(PyDict_GET_SIZE(dict));
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value);) {
    add(key, way.fixed());
    add(value, way);
  }
}

void FlatArguments::add_contents(PyObject* object, ObjectKind kind, Way way) {
  if (kind == ObjectKind::Tensor) return add_tensor(object, way.in_object);
  Reading reading;
  if (kind == ObjectKind::Dict) {
    add_entries(object, way);
    if (PyODict_Check(object)) read_part(object, kind, StatePart::Order, {}, {}, reading);
    if (is_defaultdict(object)) read_part(object, kind, StatePart::Contents, {}, {}, reading);
    way.may_vary = false;
  } else {
    read_part(object, kind, StatePart::Contents, {}, {}, reading);
  }
  if (!reading.readable) {
    fallback_reason = {
        std::string("an argument is a large ") + Py_TYPE(object)->tp_name, Advice::for_arguments("Pass a tensor."), {}};
  }
  word(std::ssize(reading.words));
  signature.words.insert(signature.words.end(), reading.words.begin(), reading.words.end());
  word(std::ssize(reading.objects));
  for (PyObject* item : reading.objects) {
    if (kind == ObjectKind::Holder && !fallback_reason) fallback_reason = fallback_for(item);
    add(item, way);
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
  if (options_.detail == Detail::Structure)
    signature.words.insert(signature.words.end(), {layouts[first], layouts[first + 1]});
  tensors.push_back(object);
  grouper_.add(tensor, in_object);
}

}  // namespace respool

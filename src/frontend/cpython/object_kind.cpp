#include "frontend/cpython/object_kind.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <map>
#include <unordered_map>

#include "base/names.h"
#include "frontend/cpython/torch_objects.h"
#include "tape/dtype.h"

namespace respool {
namespace {

constexpr Py_ssize_t kLargestBuffer = 64 << 10;
constexpr Py_ssize_t kMaxItemsInValue = 1024;  // of a tuple, and of those inside it

std::unordered_map<PyTypeObject*, ObjectKind>& native_kinds() {
  static auto* const kinds = new std::unordered_map<PyTypeObject*, ObjectKind>;
  return *kinds;
}

// Every class statement gives its class these two functions; a C type with state of its own has others.
bool is_written_in_python(const PyTypeObject* type) {
  static const PyTypeObject* const sample = type_named("argparse", "Namespace");
  return type->tp_dealloc == sample->tp_dealloc && type->tp_traverse == sample->tp_traverse;
}

ObjectKind kind_by_name(std::string_view name) {
  using enum ObjectKind;
  static const std::map<ObjectKind, std::vector<std::string_view>> names = {
      {Value,
       {"NoneType", "bool", "int", "float", "complex", "str", "bytes", "range", "torch.device", "torch.Size",
        "numpy.float64", "numpy.bool", "numpy.bool_"}},
      {Token,
       {"ellipsis",
        "NotImplementedType",
        "code",
        "method_descriptor",
        "classmethod_descriptor",
        "wrapper_descriptor",
        "getset_descriptor",
        "member_descriptor",
        "instancemethod",
        "re.Pattern",
        "_thread.lock",
        "_thread.RLock",
        "types.GenericAlias",
        "types.UnionType",
        "_abc._abc_data",
        "pybind11_static_property",
        "_collections._tuplegetter",
        "collections._tuplegetter",
        "operator.itemgetter",
        "operator.attrgetter",
        "Token.MISSING",
        "functools._PlaceholderType",
        "torch.dtype",
        "torch.layout",
        "torch.memory_format",
        "torch.qscheme",
        "torch.finfo",
        "torch.iinfo",
        "torch._C.FunctionSchema",
        "torch._C.DispatchKeySet",
        "torch._C._DispatchOperatorHandle",
        "torch._C._PyObjectDispatchFunc",
        "torch._C._PyObjectRedispatchFunc",
        "torch._C._VariableFunctionsClass",
        "numpy.ufunc",
        "numpy._ArrayFunctionDispatcher"}},
      {Plain, {"object", "types.SimpleNamespace", "typing.Generic", "Generic"}},
      {Holder,
       {"method", "method-wrapper", "property", "staticmethod", "classmethod", "cell", "slice", "mappingproxy",
        "dict_keys", "dict_values", "dict_items", "functools.partial", "collections.deque",
        "string.templatelib.Template", "string.templatelib.Interpolation"}},
      {Memo, {"functools._lru_cache_wrapper"}},
      {MemoLink, {"functools._lru_list_elem"}},
      {ContextVar, {"_contextvars.ContextVar"}},
      {WeakRef, {"weakref.ReferenceType", "weakref.ProxyType", "weakref.CallableProxyType"}},
      {ThreadLocal, {"_thread._local"}},
  };
  for (const auto& [kind, members] : names) {
    if (std::find(members.begin(), members.end(), name) != members.end()) return kind;
  }
  if (is_process_group(name)) return Token;
  return starts_with_one_of(name, {"typing.", "numpy.dtype", "torch._C._distributed."}) ? Token : Opaque;
}

ObjectKind classify(PyTypeObject* native) {
  if (const ObjectKind named = kind_by_name(native->tp_name); named != ObjectKind::Opaque) return named;
  const std::pair<PyTypeObject*, ObjectKind> bases[] = {
      {&PyTuple_Type, ObjectKind::Tuple},       {&PyList_Type, ObjectKind::List},
      {&PySet_Type, ObjectKind::Set},           {&PyFrozenSet_Type, ObjectKind::Set},
      {&PyDict_Type, ObjectKind::Dict},         {&PyFunction_Type, ObjectKind::Function},
      {&PyCFunction_Type, ObjectKind::Builtin}, {&PyType_Type, ObjectKind::Class},
      {&PyModule_Type, ObjectKind::Module}};
  for (auto [base, kind] : bases) {
    if (PyType_IsSubtype(native, base)) return kind;
  }
  // Their bytes lack their unit.
  if (is_one_of(native->tp_name, {"numpy.timedelta64", "numpy.datetime64"})) return ObjectKind::Opaque;
  if (is_generator_type(native)) return ObjectKind::Generator;
  if (_PyType_Lookup(native, py::str("__entries").ptr())) return ObjectKind::Token;  // an enum of pybind11's
  return native->tp_as_buffer && native->tp_as_buffer->bf_getbuffer ? ObjectKind::Bytes : ObjectKind::Opaque;
}

bool is_value_within(PyObject* object, Py_ssize_t& items_left) {
  if (!PyTuple_CheckExact(object)) return kind_of(object) == ObjectKind::Value;
  PyObject** items = &PyTuple_GET_ITEM(object, 0);
  return (items_left -= PyTuple_GET_SIZE(object)) >= 0 &&
         std::all_of(items, items + PyTuple_GET_SIZE(object),
                     [&](PyObject* item) { return is_value_within(item, items_left); });
}

}  // namespace

PyTypeObject* native_base(PyTypeObject* type) {
  while (is_written_in_python(type)) type = type->tp_base;
  return type;
}

ObjectKind kind_of(PyObject* object) {
  PyTypeObject* type = Py_TYPE(object);
  const bool is_heap = type->tp_flags & Py_TPFLAGS_HEAPTYPE;
  if (is_heap && is_tensor_type(type)) return ObjectKind::Tensor;
  PyTypeObject* native = is_heap ? native_base(type) : type;
  auto found = native_kinds().find(native);
  if (found == native_kinds().end()) {
    Py_INCREF(native);
    found = native_kinds().emplace(native, classify(native)).first;
  }
  const ObjectKind kind = found->second;
  if (kind == ObjectKind::Class) {
    const auto flags = reinterpret_cast<PyTypeObject*>(object)->tp_flags;
    return (flags & Py_TPFLAGS_HEAPTYPE) && !(flags & Py_TPFLAGS_IMMUTABLETYPE) ? kind : ObjectKind::Token;
  }
  // A member of an int or str enum is one of a kind. So are a sentinel and a logger.
  if (kind == ObjectKind::Value && native != type) return ObjectKind::Token;
  if (kind == ObjectKind::Plain && (type == &PyBaseObject_Type || is_logging_type(type))) return ObjectKind::Token;
  return kind;
}

bool has_attributes(PyObject* object, ObjectKind kind) {
  if (kind == ObjectKind::Plain) return true;
  if (PyType_Check(object) || kind == ObjectKind::Module || kind == ObjectKind::ThreadLocal) return false;
  PyTypeObject* type = Py_TYPE(object);
  if ((type->tp_flags & Py_TPFLAGS_HEAPTYPE) && is_written_in_python(type)) return true;
  if (kind == ObjectKind::Function || kind == ObjectKind::Holder || kind == ObjectKind::Opaque) return false;
  return type->tp_dictoffset != 0 || (type->tp_flags & Py_TPFLAGS_MANAGED_DICT);
}

bool has_slots(PyObject* object) {
  bool found = false;
  for_each_slot(object, [&](const char*, PyObject*) { found = true; });
  return found;
}

PyObject* dict_of(PyObject* object) {
  PyObject** dict = _PyObject_GetDictPtr(object);
  return dict ? *dict : nullptr;
}

bool is_value(PyObject* object) {
  Py_ssize_t items_left = kMaxItemsInValue;
  return is_value_within(object, items_left);
}

bool is_numpy_float(PyObject* object) {
  return Py_TYPE(object)->tp_basicsize == PyFloat_Type.tp_basicsize &&
         std::strcmp(Py_TYPE(object)->tp_name, "numpy.float64") == 0;
}

PyObject* numpy_object_in(PyObject* object) {
  if (!PyTuple_CheckExact(object)) return std::strncmp(Py_TYPE(object)->tp_name, "numpy.", 6) == 0 ? object : nullptr;
  for (PyObject* item : is_value(object) ? items_of(object) : std::span<PyObject* const>()) {
    if (PyObject* found = numpy_object_in(item)) return found;
  }
  return nullptr;
}

bool is_float(PyObject* object) { return PyFloat_CheckExact(object) || is_numpy_float(object); }

bool is_number(PyObject* object) {
  if (!PyLong_CheckExact(object)) return is_float(object);
  int overflow = 0;
  PyLong_AsLongLongAndOverflow(object, &overflow);
  return overflow == 0 || !py::bool_(owned(PyNumber_Absolute(object)) >> py::int_(128));
}

void append_number(PyObject* number, std::vector<int64_t>& key) {
  constexpr int64_t kWide = std::numeric_limits<int64_t>::min();  // three words follow
  if (!PyLong_CheckExact(number)) return key.push_back(std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(number)));
  int overflow = 0;
  const int64_t narrow = PyLong_AsLongLongAndOverflow(number, &overflow);
  key.push_back(overflow == 0 ? narrow : kWide);
  if (key.back() != kWide) return;
  for (const int shift : {0, 64, 128}) {
    key.push_back(static_cast<int64_t>(PyLong_AsUnsignedLongLongMask((borrowed(number) >> py::int_(shift)).ptr())));
  }
}

int64_t hash_of_number(PyObject* number) {
  if (!PyLong_CheckExact(number)) return std::bit_cast<int64_t>(PyFloat_AS_DOUBLE(number));
  int overflow = 0;
  const int64_t narrow = PyLong_AsLongLongAndOverflow(number, &overflow);
  return overflow == 0 ? narrow : PyObject_Hash(number);
}

bool same_value(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (!a || !b || Py_TYPE(a) != Py_TYPE(b)) return false;
  if (is_float(a)) return same_double(PyFloat_AS_DOUBLE(a), PyFloat_AS_DOUBLE(b));
  if (PyComplex_CheckExact(a)) {
    return same_double(PyComplex_RealAsDouble(a), PyComplex_RealAsDouble(b)) &&
           same_double(PyComplex_ImagAsDouble(a), PyComplex_ImagAsDouble(b));
  }
  if (PyTuple_CheckExact(a)) {
    PyObject** x = &PyTuple_GET_ITEM(a, 0);
    PyObject** y = &PyTuple_GET_ITEM(b, 0);
    return std::equal(x, x + PyTuple_GET_SIZE(a), y, y + PyTuple_GET_SIZE(b),
                      [](PyObject* i, PyObject* j) { return same_value(i, j); });
  }
  if (PyRange_Check(a)) {  // `==` compares only their items
    const auto agree = [&](const char* bound) { return py::getattr(a, bound).equal(py::getattr(b, bound)); };
    return agree("start") && agree("stop") && agree("step");
  }
  return py::handle(a).equal(py::handle(b));
}

PyTypeObject* plain_type_of_sequence(PyObject* sequence) {
  if (PyList_Check(sequence)) return &PyList_Type;
  return Py_TYPE(sequence) == size_type() ? size_type() : &PyTuple_Type;
}

py::object make_sequence(PyTypeObject* type, std::span<py::object> items) {
  const auto count = std::ssize(items);
  py::object made = owned(type == &PyList_Type    ? PyList_New(count)
                          : type == &PyTuple_Type ? PyTuple_New(count)
                                                  : type->tp_alloc(type, count));
  PyObject** slots = PySequence_Fast_ITEMS(made.ptr());
  for (py::object& item : items) *slots++ = item.release().ptr();
#if PY_VERSION_HEX >= 0x030e0000
  if (PyTuple_Check(made.ptr())) reinterpret_cast<PyTupleObject*>(made.ptr())->ob_hash = -1;
#endif
  return made;
}

std::vector<PyObject*> held_by(PyObject* holder) {
  std::vector<PyObject*> held;
  const auto collect = [](PyObject* object, void* list) {
    static_cast<std::vector<PyObject*>*>(list)->push_back(object);
    return 0;
  };
  native_base(Py_TYPE(holder))->tp_traverse(holder, collect, &held);
  return held;
}

bool append_bytes(PyObject* object, std::vector<int64_t>& key) {
  Py_buffer view;
  if (PyObject_GetBuffer(object, &view, PyBUF_RECORDS_RO) != 0) {
    clear_error();
    return false;
  }
  const std::string_view format = view.format ? view.format : "B";
  const bool readable = view.len <= kLargestBuffer && format.find('O') == std::string_view::npos;
  if (readable) {
    key.insert(key.end(), format.begin(), format.end());
    key.insert(key.end(), {-1 - view.ndim, view.readonly});
    key.insert(key.end(), view.shape, view.shape + view.ndim);
    if (view.strides) key.insert(key.end(), view.strides, view.strides + view.ndim);
    const size_t start = key.size();
    key.resize(start + (view.len + sizeof(int64_t) - 1) / sizeof(int64_t));
    PyBuffer_ToContiguous(key.data() + start, &view, view.len, 'C');
  }
  PyBuffer_Release(&view);
  return readable;
}

PyObject* table_of_memo(PyObject* wrapper) {
  // The wrapper lists the key and the result of each link, then its table, and its own attributes last.
  const std::vector<PyObject*> held = held_by(wrapper);
  const auto table = std::find_if(held.rbegin(), held.rend(),
                                  [&](PyObject* o) { return PyDict_CheckExact(o) && o != dict_of(wrapper); });
  return table == held.rend() ? nullptr : *table;
}

bool is_process_group(std::string_view type_name) {
  return is_one_of(type_name,
                   {"torch._C._distributed_c10d.ProcessGroup", "torch.distributed.distributed_c10d.ProcessGroup"});
}

bool is_logging_type(PyTypeObject* type) {
  static PyTypeObject* const logger = type_named("logging", "Logger");
  static const PyTypeObject* const manager = type_named("logging", "Manager");
  return type == manager || PyType_IsSubtype(type, logger);
}

py::object native_attribute(PyObject* object, const char* name) {
  PyObject* descriptor = _PyType_Lookup(native_base(Py_TYPE(object)), py::str(name).ptr());
  return owned(Py_TYPE(descriptor)->tp_descr_get(descriptor, object, nullptr));
}

bool is_deque(PyObject* object) {
  return std::string_view(native_base(Py_TYPE(object))->tp_name) == "collections.deque";
}

bool is_defaultdict(PyObject* dict) {
  return !PyDict_CheckExact(dict) && std::string_view(native_base(Py_TYPE(dict))->tp_name) == "collections.defaultdict";
}

bool is_user_dict(PyObject* object) {
  static PyTypeObject* const user_dict = type_named("collections", "UserDict");
  return PyObject_TypeCheck(object, user_dict);
}

// Iterating over an OrderedDict would hash its keys, which can run Python, and so other threads.
std::vector<PyObject*> ordered_keys(PyObject* dict) {
  struct OrderedNode {
    PyObject* key;
    Py_hash_t hash;
    const OrderedNode* next;
  };
  struct OrderedDict {
    PyDictObject dict;
    const OrderedNode* first;
  };
  std::vector<PyObject*> keys;
  if (PyODict_Check(dict)) {
    for (const OrderedNode* node = reinterpret_cast<OrderedDict*>(dict)->first; node; node = node->next) {
      keys.push_back(node->key);
    }
    return keys;
  }
  PyObject* key = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, nullptr);) keys.push_back(key);
  return keys;
}

void register_holder(PyTypeObject* type) { native_kinds()[type] = ObjectKind::Holder; }

}  // namespace respool

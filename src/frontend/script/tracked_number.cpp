#include "frontend/script/tracked_number.h"

#include <array>
#include <bit>
#include <cstring>

#include "frontend/cpython/errors.h"
#include "frontend/script/numpy_calls.h"
#include "frontend/script/script_writer.h"

namespace respool {
namespace {

// It starts as the number's own object does, so that a change of its type makes it that number.
struct TrackedObject {
  PyObject base;
  std::array<int64_t, 4> number;
  PyObject* value;  // owned
  Register source;
};

PyTypeObject tracked_int_type;
PyTypeObject tracked_float_type;

TrackedObject& as_tracked(PyObject* object) { return *reinterpret_cast<TrackedObject*>(object); }

// The bytes of a number's object after its header.
size_t bytes_of_number(PyObject* number) {
  if (is_float(number)) return sizeof(double);
  const py::object magnitude = owned(PyNumber_Absolute(number));
  size_t digits = 1;
  while (py::bool_(magnitude >> py::int_(digits * PyLong_SHIFT))) ++digits;
  return PyLong_Type.tp_basicsize - sizeof(PyObject) + digits * sizeof(digit);
}

// Calls a function of Python's `operator` module, as an instruction if this thread is writing a script.
py::object apply(PyObject* function, std::initializer_list<PyObject*> operands) {
  const auto is_plain = [](PyObject* operand) {
    return is_tracked(operand) || PyLong_CheckExact(operand) || is_float(operand) || PyBool_Check(operand);
  };
  std::vector<py::object> held(operands.size());
  std::ranges::transform(operands, held.begin(), borrowed);
  const py::object arguments = make_sequence(&PyTuple_Type, held);
  if (std::ranges::all_of(operands, is_plain)) return ScriptWriter::compute(function, arguments.ptr());
  // A number would leave the operation to the other operand. A tensor, a sequence or a Python class then gets it.
  // NumPy's would make an array of any but a tensor.
  const bool is_numpys = std::ranges::any_of(
      operands, [](PyObject* operand) { return is_tracked(operand) && is_numpy_float(value_of_tracked(operand)); });
  const auto takes_over = [&](PyObject* operand) {
    const PyNumberMethods* own = native_base(Py_TYPE(operand))->tp_as_number;
    return !is_tracked(operand) && (is_tensor_type(Py_TYPE(operand)) || (!is_numpys && (!own || !own->nb_add)));
  };
  if (std::ranges::any_of(operands, takes_over)) return borrowed(Py_NotImplemented);
  return owned(PyObject_Call(function, pinned(arguments.ptr()).ptr(), nullptr));
}

template <size_t kLength>
struct OperatorName {
  constexpr OperatorName(const char (&name)[kLength]) { std::copy_n(name, kLength, text); }  // NOLINT(*-explicit-*)
  char text[kLength]{};
};

template <OperatorName kName, typename... Operands>
PyObject* operate(Operands... operands) {
  return from_python([&] {
    static PyObject* const function = object_named("_operator", kName.text);
    return apply(function, {operands...});
  });
}

template <OperatorName kName>
constexpr binaryfunc kBinary = operate<kName, PyObject*, PyObject*>;
template <OperatorName kName>
constexpr unaryfunc kUnary = operate<kName, PyObject*>;

PyObject* divide_with_rest(PyObject* a, PyObject* b) {
  return from_python([&] {
    static PyObject* const function = object_named("builtins", "divmod");
    return apply(function, {a, b});
  });
}

PyObject* power(PyObject* base, PyObject* exponent, PyObject* modulus) {
  if (modulus == Py_None) return kBinary<"pow">(base, exponent);
  return from_python(
      [&] { return owned(PyNumber_Power(pinned(base).ptr(), pinned(exponent).ptr(), pinned(modulus).ptr())); });
}

PyObject* compare(PyObject* a, PyObject* b, int relation) {
  constexpr std::array kRelations = {kBinary<"lt">, kBinary<"le">, kBinary<"eq">,
                                     kBinary<"ne">, kBinary<"gt">, kBinary<"ge">};
  return kRelations[relation](a, b);
}

int truth(PyObject* self) {
  const auto answer = py::reinterpret_steal<py::object>(kUnary<"truth">(self));
  return answer ? answer.ptr() == Py_True : -1;
}

template <PyObject* (*kAsk)(PyObject*)>
PyObject* ask_pinned(PyObject* self) {
  return from_python([&] { return owned(kAsk(pinned(self).ptr())); });
}

Py_hash_t hash_pinned(PyObject* self) {
  const auto value = py::reinterpret_steal<py::object>(from_python([&] { return pinned(self); }));
  return value ? PyObject_Hash(value.ptr()) : -1;
}

// Asking for an attribute that numbers lack tells nothing of the value.
PyObject* attribute(PyObject* self, PyObject* name) {
  return from_python([&] {
    py::object found = owned(PyObject_GetAttr(value_of_tracked(self), name));
    if (text_of(name) != "__class__") pinned(self);
    return found;
  });
}

// The methods that C code looks up on the type.
template <OperatorName kName>
PyObject* forward(PyObject* self, PyObject* arguments) {
  return from_python([&] {
    return owned(PyObject_Call(py::object(pinned(self).attr(kName.text)).ptr(), pinned(arguments).ptr(), nullptr));
  });
}

void define(PyTypeObject& type, const char* name, PyNumberMethods* operators) {
  static PyMethodDef methods[] = {
      {"__format__", forward<"__format__">, METH_VARARGS, nullptr},
      {"__round__", forward<"__round__">, METH_VARARGS, nullptr},
      {"__trunc__", forward<"__trunc__">, METH_VARARGS, nullptr},
      {"__floor__", forward<"__floor__">, METH_VARARGS, nullptr},
      {"__ceil__", forward<"__ceil__">, METH_VARARGS, nullptr},
      {"__array_ufunc__", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(array_ufunc)),
       METH_VARARGS | METH_KEYWORDS, nullptr},
      {"__array_function__", array_function, METH_VARARGS, nullptr},
      {}};
  Py_SET_REFCNT(&type, 1);
  type.tp_name = name;
  type.tp_basicsize = sizeof(TrackedObject);
  type.tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION;
  type.tp_as_number = operators;
  type.tp_richcompare = compare;
  type.tp_hash = hash_pinned;
  type.tp_repr = ask_pinned<PyObject_Repr>;
  type.tp_getattro = attribute;
  type.tp_methods = methods;
  if (PyType_Ready(&type) != 0) throw py::error_already_set();
}

void define_types() {
  static PyNumberMethods of_floats = {.nb_add = kBinary<"add">,
                                      .nb_subtract = kBinary<"sub">,
                                      .nb_multiply = kBinary<"mul">,
                                      .nb_remainder = kBinary<"mod">,
                                      .nb_divmod = divide_with_rest,
                                      .nb_power = power,
                                      .nb_negative = kUnary<"neg">,
                                      .nb_positive = kUnary<"pos">,
                                      .nb_absolute = kUnary<"abs">,
                                      .nb_bool = truth,
                                      .nb_int = ask_pinned<PyNumber_Long>,
                                      .nb_float = ask_pinned<PyNumber_Float>,
                                      .nb_floor_divide = kBinary<"floordiv">,
                                      .nb_true_divide = kBinary<"truediv">};
  static PyNumberMethods of_ints = of_floats;
  of_ints.nb_invert = kUnary<"invert">;
  of_ints.nb_lshift = kBinary<"lshift">;
  of_ints.nb_rshift = kBinary<"rshift">;
  of_ints.nb_and = kBinary<"and_">;
  of_ints.nb_xor = kBinary<"xor">;
  of_ints.nb_or = kBinary<"or_">;
  of_ints.nb_index = ask_pinned<PyNumber_Index>;
  define(tracked_int_type, "respool.TrackedInt", &of_ints);
  define(tracked_float_type, "respool.TrackedFloat", &of_floats);
}

// Null if the object holds no tracked number.
py::object copy_untracked(PyObject* object, c10::function_ref<void(PyObject*)> visit, int depth) {
  constexpr int kDeepest = 16;
  if (is_tracked(object)) {
    visit(object);
    return borrowed(value_of_tracked(object));
  }
  if (depth > kDeepest) return {};
  const auto copy_all = [&](std::span<PyObject* const> items) {
    std::vector<py::object> copies;
    for (size_t i = 0; i < items.size(); ++i) {
      py::object copy = copy_untracked(items[i], visit, depth + 1);
      if (copy && copies.empty()) std::ranges::transform(items, std::back_inserter(copies), borrowed);
      if (copy) copies[i] = std::move(copy);
    }
    return copies;
  };
  if (PySlice_Check(object)) {
    const auto* slice = reinterpret_cast<PySliceObject*>(object);
    const std::vector<py::object> parts = copy_all(std::array{slice->start, slice->stop, slice->step});
    return parts.empty() ? py::object() : owned(PySlice_New(parts[0].ptr(), parts[1].ptr(), parts[2].ptr()));
  }
  if (PyTuple_Check(object) || PyList_Check(object)) {
    std::vector<py::object> items = copy_all(items_of(object));
    return items.empty() ? py::object() : make_sequence(plain_type_of_sequence(object), items);
  }
  py::object dict;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; PyDict_CheckExact(object) && PyDict_Next(object, &position, &key, &value);) {
    const py::object copy = copy_untracked(value, visit, depth + 1);
    if (copy && !dict) dict = owned(PyDict_Copy(object));
    if (copy) dict[key] = copy;
  }
  return dict;
}

}  // namespace

bool is_tracked(PyObject* object) {
  return Py_TYPE(object) == &tracked_int_type || Py_TYPE(object) == &tracked_float_type;
}

PyObject* value_of_tracked(PyObject* tracked) { return as_tracked(tracked).value; }

Register register_of_tracked(PyObject* tracked) { return as_tracked(tracked).source; }

void set_register_of_tracked(PyObject* tracked, Register source) { as_tracked(tracked).source = source; }

py::object TrackedNumbers::make(PyObject* number, Register source) {
  if (!(tracked_float_type.tp_flags & Py_TPFLAGS_READY)) define_types();
  made_.reserve(std::bit_ceil(made_.size() + 1));
  py::object made = owned(PyType_GenericAlloc(is_float(number) ? &tracked_float_type : &tracked_int_type, 0));
  TrackedObject& tracked = as_tracked(made.ptr());
  std::memcpy(tracked.number.data(), number + 1, bytes_of_number(number));
#if PY_VERSION_HEX >= 0x030e0000
  constexpr int64_t kSmallIntFlag = 4;  // an int that has it is never freed
  if (!is_float(number)) tracked.number[0] &= ~kSmallIntFlag;
#endif
  tracked.value = Py_NewRef(number);
  tracked.source = source;
  made_.push_back(Py_NewRef(made.ptr()));
  return made;
}

void TrackedNumbers::end() {
  for (PyObject* tracked : std::exchange(made_, {})) {
    PyObject* value = value_of_tracked(tracked);
    if (Py_REFCNT(tracked) > 1) Py_SET_TYPE(tracked, Py_TYPE(value));
    Py_DECREF(value);
    Py_DECREF(tracked);
  }
}

py::object untracked(PyObject* object, c10::function_ref<void(PyObject*)> visit) {
  py::object copy = object ? copy_untracked(object, visit, 0) : py::object();
  return copy ? copy : borrowed(object);
}

py::object pinned(PyObject* object) {
  return untracked(object, [](PyObject* tracked) { ScriptWriter::pin(tracked); });
}

}  // namespace respool

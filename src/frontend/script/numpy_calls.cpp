#include "frontend/script/numpy_calls.h"

#include <algorithm>

#include "base/names.h"
#include "frontend/cpython/errors.h"
#include "frontend/script/script_writer.h"

namespace respool {
namespace {

bool stands_for_number(PyObject* object) { return is_tracked(object) || is_number(object); }

bool has_float(PyObject* arguments) {
  const py::object values = untracked(arguments);
  return std::ranges::any_of(items_of(values.ptr()), [](PyObject* value) { return is_float(value); });
}

bool is_named(const py::handle& function, std::initializer_list<std::string_view> names) {
  return is_one_of(text_of(py::getattr(function, "__name__", py::none()).ptr()), names);
}

bool is_array_of_floats(const py::handle& object) {
  return std::string_view(Py_TYPE(object.ptr())->tp_name) == "numpy.ndarray" &&
         py::object(object.attr("dtype")).equal(py::str("float64"));
}

// NumPy compares one of its floats with a foreign object as an array without dimensions.
py::object with_scalars(PyObject* inputs) {
  std::vector<py::object> items;
  for (const py::handle item : items_of(inputs)) {
    const bool is_scalar = is_array_of_floats(item) && item.attr("ndim").cast<int>() == 0;
    items.push_back(is_scalar ? item[py::tuple()] : borrowed(item.ptr()));
  }
  return make_sequence(&PyTuple_Type, items);
}

// A table of floats as a list, from which NumPy makes the same array again. Null for anything else.
py::object table_of(const py::handle& object) {
  py::object list = is_array_of_floats(object) ? object.attr("tolist")() : borrowed(object.ptr());
  const bool is_table = PyList_CheckExact(list.ptr()) && Py_SIZE(list.ptr()) > 0 &&
                        std::ranges::all_of(items_of(list.ptr()), stands_for_number);
  return is_table ? list : py::object();
}

}  // namespace

PyObject* array_ufunc(PyObject*, PyObject* arguments, PyObject* keywords) {
  return from_python([&] {
    const py::tuple all = borrowed(arguments);
    const py::object inputs = owned(PyTuple_GetSlice(arguments, 2, PY_SSIZE_T_MAX));
    const py::object numbers = with_scalars(inputs.ptr());
    const ScriptWriter* writer = ScriptWriter::current();
    const bool is_plain = writer && !writer->pins_floats && !keywords && text_of(all[1].ptr()) == "__call__" &&
                          std::ranges::all_of(items_of(numbers.ptr()), stands_for_number);
    if (is_plain && (is_named(all[0], {"sqrt", "exp", "log", "sin", "cos", "tanh", "divide"}) ||
                     (has_float(numbers.ptr()) &&
                      is_named(all[0], {"add", "subtract", "multiply", "power", "absolute", "maximum", "minimum",
                                        "less", "less_equal", "greater", "greater_equal"})))) {
      return ScriptWriter::compute(all[0].ptr(), numbers.ptr());
    }
    const py::object method = all[0].attr(all[1]);
    return owned(PyObject_Call(method.ptr(), pinned(inputs.ptr()).ptr(), pinned(keywords).ptr()));
  });
}

// Step caches rescale a distance with a polynomial.
PyObject* array_function(PyObject*, PyObject* arguments) {
  return from_python([&] {
    const py::tuple all = borrowed(arguments);
    const py::tuple given = all[2];
    // The function itself would run its dispatcher's lines a second time.
    const py::object plain = py::getattr(all[0], "_implementation", all[0]);
    if (is_named(all[0], {"polyval"}) && given.size() == 2 && py::len(all[3]) == 0 && is_tracked(given[1].ptr()) &&
        is_float(value_of_tracked(given[1].ptr()))) {
      if (const py::object table = table_of(given[0]))
        return ScriptWriter::compute(plain.ptr(), py::make_tuple(table, given[1]).ptr());
    }
    return owned(PyObject_Call(plain.ptr(), pinned(given.ptr()).ptr(), pinned(all[3].ptr()).ptr()));
  });
}

}  // namespace respool

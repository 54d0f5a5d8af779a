#include "bindings/python_errors.h"

#include <torch/csrc/Exceptions.h>

#include <stdexcept>

#include "bindings/python.h"
#include "engine/interrupt.h"

namespace respool {
namespace {

struct PythonError : std::runtime_error {
  PythonError(const std::string& message, const py::error_already_set& error)
      : std::runtime_error(message), original(std::make_exception_ptr(error)) {}
  std::exception_ptr original;
};

// Making a string runs the handlers of pending signals, and pybind11's `what` drops whatever they raise.
[[noreturn]] void throw_for_engine(const py::error_already_set& error) {
  if (is_interrupt(error)) throw Interrupt{std::make_exception_ptr(error)};
  std::string message = Py_TYPE(error.value().ptr())->tp_name;
  try {
    message.append(": ").append(text_of(owned(PyObject_Str(error.value().ptr())).ptr()));
  } catch (const py::error_already_set& other) {
    if (is_interrupt(other)) throw Interrupt{std::current_exception()};
  }
  throw PythonError(message, error);
}

}  // namespace

void translate_python_error() {
  const py::gil_scoped_acquire gil;
  try {
    throw;
  } catch (const py::error_already_set& error) {
    throw_for_engine(error);
  } catch (const std::exception&) {
    // Torch's own `python_error` leaves the error set in the thread.
    if (PyErr_Occurred()) throw_for_engine(py::error_already_set());
  }
}

void raise_in_python(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (py::error_already_set& python_error) {
    python_error.restore();
  } catch (const PythonError& translated) {
    raise_in_python(translated.original);
  } catch (const Interrupt& interrupt) {
    raise_in_python(interrupt.error);
  } catch (...) {
    torch::translate_exception_to_python(error);
  }
}

}  // namespace respool

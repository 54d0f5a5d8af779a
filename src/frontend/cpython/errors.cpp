#include "frontend/cpython/errors.h"

#include <sys/syscall.h>
#include <torch/csrc/Exceptions.h>
#include <unistd.h>

#include <algorithm>
#include <stdexcept>

#include "engine/aten/errors.h"
#include "frontend/cpython/python.h"

#include "frontend/cpython/call_context.h"

namespace respool {
namespace {

struct PythonError : std::runtime_error {
  PythonError(const std::string& message, const py::error_already_set& error)
      : std::runtime_error(message), original(std::make_exception_ptr(error)) {}
  std::exception_ptr original;
};

// Making a string runs the handlers of pending signals, and pybind11's `what` drops whatever they raise.
[[noreturn]] void throw_for_engine(const py::error_already_set& error) {
  if (is_interrupt(error) || is_from_signal_handler(error)) throw Interrupt{std::make_exception_ptr(error)};
  std::string message = Py_TYPE(error.value().ptr())->tp_name;
  try {
    message.append(": ").append(text_of(owned(PyObject_Str(error.value().ptr())).ptr()));
  } catch (const py::error_already_set& other) {
    if (is_interrupt(other)) throw Interrupt{std::current_exception()};
  }
  throw PythonError(message, error);
}

}  // namespace

// A signal's handler is given the frame that it has interrupted, which stands before its own in the traceback.
bool is_from_signal_handler(const py::error_already_set& error) {
  py::object caller = py::none();
  for (py::object entry = error.trace(); entry && !entry.is_none(); entry = entry.attr("tb_next")) {
    const py::object frame = entry.attr("tb_frame");
    const auto is_caller = [&](const py::handle& value) { return !caller.is_none() && value.is(caller); };
    for (const py::handle value : frame.attr("f_locals").attr("values")()) {
      const bool is_packed = PyTuple_CheckExact(value.ptr()) && std::any_of(value.begin(), value.end(), is_caller);
      if (is_packed || is_caller(value)) return true;
    }
    caller = frame;
  }
  return false;
}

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

void handle_python_signals() {
  if (syscall(SYS_gettid) != getpid()) return;  // only the main thread runs them
  if (CallContext::current().defers_signals) return;
  const py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw Interrupt{std::make_exception_ptr(py::error_already_set())};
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

#pragma once

#include <exception>

#include "frontend/cpython/python.h"

// Python's errors on their way through the engine, and C++ errors on their way to Python.
namespace respool {

// Call it while an exception is being handled. An error of Python's is thrown again in a form that the engine can
// catch and read without Python, and an interrupt or the error of a signal's handler as an Interrupt. Any other is left
// alone. It takes the GIL.
void translate_python_error();

// Runs the handlers of the signals that have come, and throws what one raises as an Interrupt. It takes the GIL.
void handle_python_signals();

// Sets the Python error that torch would set for a C++ exception, or the one that was translated.
void raise_in_python(const std::exception_ptr& error);

bool is_from_signal_handler(const py::error_already_set& error);

// For a function that Python calls: the body's object, or null with its error set.
template <typename Body>
PyObject* from_python(Body&& body) noexcept {
  try {
    return body().release().ptr();
  } catch (...) {
    raise_in_python(std::current_exception());
    return nullptr;
  }
}

}  // namespace respool

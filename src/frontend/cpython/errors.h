#pragma once

#include <exception>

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

}  // namespace respool

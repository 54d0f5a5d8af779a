#pragma once

#include <cstdint>
#include <vector>

// State of the interpreter that C code reads, so that no line of Python names it.
namespace respool {

// Appends the C locale, the warnings that are errors, and the ATen kernels that Python has replaced.
void append_ambient_state(std::vector<int64_t>& key);

// True while a debugger or a coverage tool is told of the lines that this thread runs.
bool is_debugged();

}  // namespace respool

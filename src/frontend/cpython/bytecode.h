#pragma once

#include <opcode.h>

#include "frontend/cpython/python.h"

namespace respool {

// Calls `visit(opcode, argument, byte offset)` for each instruction.
template <typename Visitor>
void for_each_instruction(PyCodeObject* code, Visitor&& visit) {
  const py::object bytes = owned(PyCode_GetCode(code));
  const auto* units = reinterpret_cast<const unsigned char*>(PyBytes_AS_STRING(bytes.ptr()));
  int argument = 0;
  for (int at = 0; at < PyBytes_GET_SIZE(bytes.ptr()); at += 2) {
    argument = argument << 8 | units[at + 1];
    if (units[at] == EXTENDED_ARG) continue;
    visit(units[at], argument, at);
    argument = 0;
  }
}

}  // namespace respool

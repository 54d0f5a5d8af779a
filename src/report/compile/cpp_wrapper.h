#pragma once

#include "report/compile/generated_code.h"

// Reading generated code that launches its kernels from C++: that of AOTInductor, and of the option cpp_wrapper.
namespace respool::report {

// The result's kind is left empty. It has no entry if the source is not such code.
GeneratedCode read_cpp_wrapper(std::string_view source);

}  // namespace respool::report

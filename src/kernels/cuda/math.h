#pragma once

#include <string>
#include <string_view>

#include "kernels/kernel.h"

// How types and nodes are spelled in generated CUDA source.
namespace respool {

// Helpers that every generated kernel starts with. It includes no header: that keeps NVRTC fast.
std::string_view cuda_prelude();

std::string_view memory_type(DType dtype);
std::string_view register_type(DType dtype);
std::string to_register(DType dtype, const std::string& stored);
std::string to_memory(DType dtype, const std::string& value);

// The value of a node other than a Load or a Constant, given the names of its operands and the first one's type.
std::string cuda_expression(const Node& node, DType operand_type, const std::array<std::string, 3>& operands);

}  // namespace respool

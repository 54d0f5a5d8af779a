#pragma once

#include <string>
#include <string_view>
#include <vector>

// The work of an ATen op, from its name and its tensors.
namespace respool::report {

struct Operand {
  std::string type;  // as torch names it: "c10::BFloat16", "float", "Float"
  std::vector<double> sizes;
  double bytes = 0;  // of its distinct elements, if that is known
};

// "bf16[128,2048] bf16[2048,2048]".
std::string shapes_text(const std::vector<Operand>& operands);

// The FLOPs of a matmul, an attention or a convolution; 0 for other ops. A convolution needs its `result`, which may be
// empty.
double aten_flops(std::string_view name, const std::vector<Operand>& inputs, const std::vector<double>& result);

// A convolution's FLOPs, from its weight and its result. A transposed convolution takes its input instead of its
// result.
double convolution_flops(const std::vector<double>& result, const std::vector<double>& weight);

// The fewest bytes that the op must read and write.
double aten_bytes(std::string_view name, const std::vector<Operand>& inputs, const std::vector<Operand>& results);

// True if the op only makes a view or allocates.
bool does_no_work(std::string_view name);

}  // namespace respool::report

#pragma once

#include "report/analysis/aten_cost.h"
#include "report/model/trace.h"

// The FLOPs of an op in a torch.profiler trace, which has its arguments but not its results.
namespace respool::report {

struct Flops {
  double count = 0;
  UnknownFlops unknown = UnknownFlops::No;
};

// True if the op's FLOPs depend on arguments that are no tensors.
bool is_convolution(std::string_view op);

// True if the name of an op or a kernel says that it is a matmul, a convolution or an attention.
bool suggests_flops(std::string_view name);

// `values` has a text for each argument, as "[2, 2]" or "True". It is empty before torch 2.1.
Flops traced_flops(std::string_view op, const std::vector<Operand>& tensors,
                   const std::vector<std::string_view>& values);

}  // namespace respool::report

#include "kernels/cuda/reducer.h"

#include <fmt/format.h>

#include <stdexcept>

namespace respool {
namespace {

constexpr std::string_view kReducers =
#include "embedded/reduce.cuh.inc"
    ;

std::string_view name_of(Reduction::Method method) {
  using enum Reduction::Method;
  if (method == Sum) return "Sum";
  if (method == SumOfSquares) return "SumOfSquares";
  if (method == Max) return "Max";
  if (method == MaxOrNan) return "MaxOrNan";
  if (method == LayerMoments) return "LayerMoments";
  if (method == LerpMoments) return "LerpMoments";
  if (method == GroupMoments) return "GroupMoments";
  throw std::logic_error("a CUDA kernel has one of the CPU's reductions");
}

}  // namespace

std::string_view cuda_reducer_prelude() { return kReducers; }

std::string cuda_reducer(const Reduction& r, int64_t team) {
  return fmt::format("Reducer<{}, {}, {}, {}, {}, {}, {}, {}>", name_of(r.method), r.length, r.width, r.height,
                     r.vector, r.accumulators, r.busy_groups(), team);
}

}  // namespace respool

#include "engine/aten/blas_workspaces.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/zeros.h>
#include <torch/version.h>

#include "cuda/library.h"
#include "engine/aten/tensors.h"

namespace respool {
namespace {

// The engine does not link torch's CUDA library.
template <typename Result>
Result call_torch_cuda(const char* symbol) {
  Result (*function)() = nullptr;
  cuda::Library("libtorch_cuda.so", "libtorch_cuda.so").bind(function, symbol);
  return function();
}

}  // namespace

bool aten_keeps_blas_workspaces() {
  constexpr bool kHasChoice = TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 15;
  static const bool keeps = !kHasChoice || call_torch_cuda<bool>("_ZN2at4cuda33isCUDABlasWorkspaceCachingEnabledEv");
  return keeps;
}

void allocate_kept_blas_workspaces(Device device) {
  if (!aten_keeps_blas_workspaces()) {
    call_torch_cuda<void*>("_ZN2at4cuda22getCUDABlasLtWorkspaceEv");
    return;
  }
  const at::Tensor square = at::zeros({8, 8}, at::TensorOptions(torch_device(device)).dtype(at::kFloat));
  square.mm(square);
  at::addmm(square[0], square, square);  // with a bias it goes to cuBLASLt
}

}  // namespace respool

#include "libtorch/kernel_checks.h"

#include <algorithm>
#include <numeric>

namespace respool {
namespace {

bool is_plain_float(const at::Tensor& tensor) { return tensor.is_floating_point() && tensor.element_size() >= 2; }

}  // namespace

KernelChecks::KernelChecks(const char* kernel, const at::Tensor& x, int64_t rank)
    : prefix_(std::string("respool::kernels::") + kernel + ": "), x_(x) {
  given("x", x);
  TORCH_CHECK_TYPE(is_plain_float(x), prefix_, "x is ", x.scalar_type(),
                   ", but must be Half, BFloat16, Float or Double");
  require(x.dim() >= rank, "x has shape ", x.sizes(), ", but needs at least ", rank, " dimensions");
}

void KernelChecks::given(const char* name, const at::Tensor& tensor) const {
  TORCH_CHECK_TYPE(tensor.defined(), prefix_, name, " is undefined, but must be a tensor");
}

void KernelChecks::operand(const char* name, const at::Tensor& tensor, bool is_complex) const {
  require(tensor.device() == x_.device(), name, " is on ", tensor.device(), ", but x is on ", x_.device());
  // The two 16-bit types in one call are a model that was cast by half.
  const bool mixes_halves = tensor.dtype() != x_.dtype() && tensor.element_size() == 2 && x_.element_size() == 2;
  TORCH_CHECK_TYPE(is_complex ? tensor.element_size() >= 8 : is_plain_float(tensor) && !mixes_halves, prefix_, name,
                   " is ", tensor.scalar_type(), ", but x is ", x_.scalar_type());
}

void KernelChecks::shaped(const char* name, const at::Tensor& tensor, at::IntArrayRef shape) const {
  if (!tensor.defined()) return;
  operand(name, tensor);
  require(tensor.sizes() == shape, name, " has shape ", tensor.sizes(), ", but x has shape ", x_.sizes(), ": expected ",
          shape);
}

// Dimensions cannot be left out: (batch, width) could pass for (tokens, width).
void KernelChecks::spread(const char* name, const at::Tensor& tensor, at::IntArrayRef shape) const {
  bool fits = (tensor.dim() == 1 || tensor.dim() == std::ssize(shape)) && tensor.size(-1) == shape.back();
  for (int64_t d = 0; fits && d + 1 < tensor.dim(); ++d) fits = tensor.size(d) == 1 || tensor.size(d) == shape[d];
  require(fits, name, " has shape ", tensor.sizes(), ", but x has shape ", x_.sizes(), ": expected ", shape,
          ", with 1 in place of any size but the last");
}

int64_t KernelChecks::count(at::IntArrayRef segments) const {
  const int64_t tokens = x_.dim() >= 2 ? x_.size(-2) : -1;
  const bool add_up = std::ranges::min(segments) >= 0 && std::reduce(segments.begin(), segments.end()) == tokens;
  require(add_up || (tokens >= 0 && segments.size() == 1 && segments[0] > 0 && tokens % segments[0] == 0),
          "segments is ", segments, ", but x has shape ", x_.sizes(),
          ": expected one length that divides its tokens, or lengths that add up to them");
  return add_up ? std::ssize(segments) : tokens / segments[0];
}

void KernelChecks::rows(const char* name, const at::Tensor& tensor, at::IntArrayRef segments) const {
  if (!tensor.defined()) return;
  std::vector<int64_t> shape = x_.sizes().vec();
  const int64_t parts = segments.empty() ? 0 : count(segments);
  if (!segments.empty()) shape[shape.size() - 2] = parts;
  operand(name, tensor);
  spread(name, tensor, shape);
  require(segments.empty() || (tensor.dim() >= 2 && tensor.size(-2) == parts), name, " has shape ", tensor.sizes(),
          ", but x has shape ", x_.sizes(), ": expected a row for each of its ", parts, " segments");
}

void KernelChecks::tables(const at::Tensor& cos, const at::Tensor& sin, bool interleaved) const {
  given("cos", cos);
  require(x_.size(-1) % 2 == 0, "x has shape ", x_.sizes(), ", but its last dimension must be even");
  require(cos.is_complex() != sin.defined() && (sin.defined() || interleaved), "cos is ", cos.scalar_type(),
          " and sin is ", sin.defined() ? "given" : "undefined",
          ": expected real cos and sin, or one complex table with interleaved pairs");
  std::vector<int64_t> pairs = x_.sizes().vec();
  pairs.back() /= 2;
  operand("cos", cos, cos.is_complex());
  spread("cos", cos, cos.is_complex() || (cos.dim() > 0 && cos.size(-1) == pairs.back()) ? pairs : x_.sizes());
  if (!sin.defined()) return;
  operand("sin", sin);
  require(sin.sizes() == cos.sizes(), "sin has shape ", sin.sizes(), ", but cos has shape ", cos.sizes());
}

}  // namespace respool

#include "frontend/results/same_result.h"

#include <c10/core/GradMode.h>

#include <algorithm>

namespace respool {

bool same_result(PyObject* ours, PyObject* theirs,
                 const std::function<bool(const at::Tensor&, const at::Tensor&)>& same_tensor,
                 const FlatArguments* older) {
  FlatArguments a({.older = older});
  FlatArguments b({.older = older});
  a.add(ours);
  b.add(theirs);
  a.finish();
  b.finish();
  const c10::NoGradGuard no_grad;
  return !a.fallback_reason && a.signature == b.signature &&
         std::equal(a.tensors.begin(), a.tensors.end(), b.tensors.begin(),
                    [&](PyObject* x, PyObject* y) { return same_tensor(tensor_of(x), tensor_of(y)); });
}

}  // namespace respool

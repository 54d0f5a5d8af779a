#include "frontend/results/same_result.h"

#include <c10/core/GradMode.h>

#include <algorithm>

namespace respool {

bool same_result(PyObject* ours, PyObject* theirs, const SameTensors& same_tensors, const FlatArguments* older) {
  FlatArguments a({.older = older});
  FlatArguments b({.older = older});
  a.add(ours);
  b.add(theirs);
  a.finish();
  b.finish();
  const c10::NoGradGuard no_grad;
  const auto tensors_of = [](const FlatArguments& flat) {
    std::vector<at::Tensor> tensors(flat.tensors.size());
    std::ranges::transform(flat.tensors, tensors.begin(), [](PyObject* tensor) { return tensor_of(tensor); });
    return tensors;
  };
  return !a.fallback_reason && a.signature == b.signature && same_tensors(tensors_of(a), tensors_of(b));
}

}  // namespace respool

#pragma once

#include "frontend/region/region.h"
#include "stream/budget.h"

namespace respool {

// A module under a budget. When it is called from outside, as a model is or as the parts of `vae.decode` are, the
// budget makes room for the call.
class BudgetedModule {
 public:
  py::object call(Region& region, const Invocation& call);
  const stream::Budget::Caller& caller() const { return caller_; }

 private:
  py::object call_from_outside(Region& region, const Invocation& call, ModelBudget& budget);
  void offload_new_weights(const Region& region, PyObject* module, ModelBudget& budget);

  stream::Budget::Caller caller_;
  size_t storages_ = 0;      // a hash of the storages below the module
  int64_t paged_bytes_ = 0;  // of the whole budget, when the hash was taken
};

}  // namespace respool

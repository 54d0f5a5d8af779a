#pragma once

#include "frontend/cpython/python.h"
#include "frontend/budget/turns.h"
#include "engine/weights/device_budget.h"

namespace respool {

// The budget of one model or pipeline, and what its calls need from Python.
class ModelBudget {
 public:
  // `front` is a respool._budget.Budget, which holds no model alive.
  ModelBudget(std::shared_ptr<Residency> residency, py::object front)
      : residency_(std::move(residency)), front_(std::move(front)) {}

  const std::shared_ptr<Residency>& residency() const { return residency_; }
  const py::object& front() const { return front_; }

  // Raises or warns if the budget is less than that.
  void check(const py::handle& module, const stream::Minimum& minimum) const;

  Turns& turns() { return turns_; }

 private:
  std::shared_ptr<Residency> residency_;
  py::object front_;
  Turns turns_;
};

void add_budget_type(py::module_& module);

}  // namespace respool

#pragma once

#include "engine/weights/device_budget.h"
#include "frontend/budget/turns.h"
#include "frontend/cpython/python.h"

namespace respool {

// The budget of one model or pipeline, and what its calls need from Python.
class ModelBudget {
 public:
  // `front` is a respool._accelerate.budget.Budget, which holds no model alive.
  ModelBudget(std::shared_ptr<DeviceBudget> device_budget, py::object front)
      : device_budget_(std::move(device_budget)), front_(std::move(front)) {}

  const std::shared_ptr<DeviceBudget>& device_budget() const { return device_budget_; }
  const py::object& front() const { return front_; }

  // Raises or warns if the budget is less than the minimum.
  void check(const py::handle& module, const stream::Minimum& minimum) const;

  Turns& turns() { return turns_; }

 private:
  std::shared_ptr<DeviceBudget> device_budget_;
  py::object front_;
  Turns turns_;
};

void add_budget_type(py::module_& module);

}  // namespace respool

#include "frontend/budget/model_budget.h"

#include <pybind11/stl.h>

#include "engine/weights/offload.h"
#include "engine/weights/paged_storage.h"
#include "frontend/budget/raw_access.h"
#include "frontend/cpython/translated.h"

namespace respool {
namespace {

ModelTensors model_tensors(const py::list& weights, const py::list& followers) {
  ModelTensors tensors;
  for (const py::handle tensor : weights) tensors.weights.push_back(checked_tensor(tensor));
  for (const py::handle tensor : followers) tensors.followers.push_back(checked_tensor(tensor));
  return tensors;
}

// `testing` is a respool._accelerate.budget.TestSettings.
std::shared_ptr<ModelBudget> make_budget(const py::object& front, const std::string& device, int64_t bytes,
                                         int64_t pin_limit, bool shares_memory, const py::handle& testing) {
  const TestSettings settings{{std::chrono::microseconds(testing.attr("upload_delay").cast<int64_t>()),
                               testing.attr("pin_failure").cast<std::optional<int64_t>>().value_or(stream::kUnlimited)},
                              testing.attr("reads_driver").cast<bool>(),
                              testing.attr("seals_cpu").cast<bool>()};
  return translated([&] {
    trap_raw_access();
    return std::make_shared<ModelBudget>(
        std::make_shared<DeviceBudget>(c10::Device(device), bytes, stream::HostTerms{pin_limit, shares_memory},
                                       settings),
        front);
  });
}

void check_weights(const ModelBudget& budget, const py::handle& model, const py::list& weights) {
  budget.check(model, minimum_for(model_tensors(weights, py::list()), *budget.device_budget()));
}

void offload_tensors(const ModelBudget& budget, const py::list& weights, const py::list& followers) {
  translated([&] { put_under_budget(model_tensors(weights, followers), budget.device_budget()); });
}

void release_tensors(const py::list& weights, const py::list& followers, const std::string& device) {
  translated([&] { take_out_of_budget(model_tensors(weights, followers), c10::Device(device)); });
}

py::dict describe_budget(const ModelBudget& budget) {
  const stream::Budget::Usage usage = budget.device_budget()->budget().usage();
  py::dict description;
  description["budget_bytes"] = budget.device_budget()->budget().bytes();
  description["device_peak_bytes"] = std::max(usage.peak, usage.fixed);
  description["resident_bytes"] = usage.fixed + usage.pager.resident;
  description["streamed_bytes"] = usage.pager.weights - usage.pager.resident;
  description["pinned_bytes"] = usage.pager.pinned;
  description["staging_bytes"] = usage.pager.ring;
  description["activation_bytes"] = usage.activations;
  description["library_bytes"] = usage.libraries;
  description["spilled_bytes"] = usage.pager.spilled;
  return description;
}

}  // namespace

void ModelBudget::check(const py::handle& module, const stream::Minimum& minimum) const {
  if (minimum.total() <= device_budget_->budget().bytes()) return;
  front_.attr("on_shortfall")(module, minimum.weights, minimum.activations, minimum.libraries);
}

void add_budget_type(py::module_& module) {
  py::class_<ModelBudget, std::shared_ptr<ModelBudget>>(module, "Budget", py::module_local())
      .def(py::init(&make_budget))
      .def_property_readonly("front", &ModelBudget::front)
      .def("check", &check_weights)
      .def("offload", &offload_tensors)
      .def("close", [](const ModelBudget& budget) { translated([&] { budget.device_budget()->pager().close(); }); })
      .def("describe", &describe_budget);
  module.def("release", &release_tensors);
  module.def("is_paged", [](const py::handle& tensor) { return is_paged(checked_tensor(tensor)); });
}

}  // namespace respool

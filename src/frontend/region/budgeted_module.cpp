#include "frontend/region/budgeted_module.h"

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>

#include "engine/aten/autocast.h"
#include "engine/weights/paged_storage.h"
#include "frontend/budget/model_budget.h"
#include "frontend/budget/raw_access.h"

namespace respool {
namespace {

constexpr int kDeepestModule = 256;

// Of the parameters and buffers that are not paged, which is where new ones show.
size_t hash_of_plain_storages(PyObject* module, int depth = 0) {
  static const std::array<py::handle, 3> tables = {py::str("_parameters").release(), py::str("_buffers").release(),
                                                   py::str("_modules").release()};
  size_t hash = 0;
  PyObject* attributes = depth < kDeepestModule ? dict_of(module) : nullptr;
  for (const py::handle& name : tables) {
    PyObject* table = attributes ? PyDict_GetItem(attributes, name.ptr()) : nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t position = 0; table && PyDict_Check(table) && PyDict_Next(table, &position, nullptr, &value);) {
      if (is_module_type(Py_TYPE(value))) hash += hash_of_plain_storages(value, depth + 1);
      if (!is_tensor_type(Py_TYPE(value)) || is_paged(tensor_of(value))) continue;
      hash += c10::twang_mix64(reinterpret_cast<uintptr_t>(storage_identity(value)));
    }
  }
  return hash;
}

stream::CallSize size_of(const Invocation& call, c10::Device device) {
  FlatArguments arguments;
  arguments.add(call.args);
  arguments.add_items(call.kwargs);
  arguments.finish();
  stream::CallSize size{c10::GradMode::is_enabled()};
  for (PyObject* tensor : arguments.tensors) size.tensors.push_back(tensor_of(tensor).numel());
  for (const Input& input : arguments.inputs) size.bytes += input.storage.device() == device ? input.bytes : 0;
  return size;
}

bool is_out_of_memory(const py::error_already_set& error) {
  static const py::handle type = object_named("torch", "OutOfMemoryError");
  return error.matches(type);
}

}  // namespace

py::object BudgetedModule::call(Region& region, const Invocation& call) {
  const std::shared_ptr<ModelBudget> budget = region.session()->budget;
  Turns& turns = budget->turns();
  // A model may have other threads run its parts, and wait for them.
  const ThreadId holder = turns.holder();
  const bool joins = holder == current_thread() || (holder != 0 && !region.is_root());
  if (joins || !turns.take(budget->device_budget()->pager())) {
    const RawAccessScope scope;
    return region.call(call);
  }
  const auto leave = c10::make_scope_exit([&] { turns.give_back(); });
  return call_from_outside(region, call, *budget);
}

// A call that replays has proved that the module has the weights that it had.
void BudgetedModule::offload_new_weights(const Region& region, PyObject* module, ModelBudget& budget) {
  // Under a transform of torch.func, its weights may be wrappers that are gone after the call.
  if (c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerFrontMode)) return;
  const stream::Pager& pager = budget.device_budget()->pager();
  if (region.replayed_last_call() && pager.usage().weights == paged_bytes_) return;
  if (hash_of_plain_storages(module) != storages_) {
    budget.front().attr("offload_new")(py::handle(module), region.session()->budget);
    storages_ = hash_of_plain_storages(module);
  }
  paged_bytes_ = pager.usage().weights;
}

py::object BudgetedModule::call_from_outside(Region& region, const Invocation& call, ModelBudget& model_budget) {
  offload_new_weights(region, call.target, model_budget);
  stream::Budget& budget = model_budget.device_budget()->budget();
  stream::CallSize size = size_of(call, model_budget.device_budget()->device());
  if (const auto minimum = budget.minimum_for(caller_, size)) model_budget.check(call.target, *minimum);
  {
    const py::gil_scoped_release unlocked;
    model_budget.device_budget()->queue();  // which checks that no graph is being captured
    budget.begin(caller_, std::move(size));
  }
  py::object result;
  try {
    const auto no_copies_of_weights = no_autocast_cache_without_grad();
    const RawAccessScope scope;
    result = region.call(
        {call.target, call.args, call.kwargs, call.call_python, call.method, [&] { budget.before_python(); }});
  } catch (const py::error_already_set& error) {
    if (is_out_of_memory(error)) budget.distrust();
    budget.end(false);
    throw;
  } catch (...) {
    budget.end(false);
    throw;
  }
  if (const auto minimum = budget.end(true)) model_budget.check(call.target, *minimum);
  return result;
}

}  // namespace respool

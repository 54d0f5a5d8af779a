#include "frontend/effects/recasts.h"

#include <algorithm>

#include "engine/aten/recording_pause.h"
#include "engine/aten/tensors.h"
#include "engine/weights/paged_storage.h"
#include "frontend/cpython/errors.h"
#include "frontend/cpython/torch_objects.h"

namespace respool {
namespace {

thread_local RecastScope* innermost_recast_scope = nullptr;
setter original_data_setter = nullptr;

bool holds_every_value(c10::ScalarType wide, c10::ScalarType narrow) {
  const bool is_fp8 = narrow == at::kFloat8_e4m3fn || narrow == at::kFloat8_e5m2;
  if (wide == at::kHalf || wide == at::kBFloat16) return is_fp8;
  return wide == at::kFloat && (is_fp8 || narrow == at::kHalf || narrow == at::kBFloat16);
}

// Once Python has asked for a storage, its object lives on and counts as a user.
bool has_one_user(const c10::StorageImpl& storage, size_t users) {
  PyObject* object = storage.pyobj_slot()->load_pyobj();
  return users == (object && Py_REFCNT(object) == 1 ? 2U : 1U);
}

bool owns_its_memory(const at::Tensor& tensor) {
  return !unsupported_kind(tensor) &&
         has_one_user(*tensor.storage().unsafeGetStorageImpl(), tensor.storage().use_count());
}

// That function drops the value once it has assigned it.
bool is_in_module_apply() {
  static PyObject* const code =
      py::object(py::handle(object_named("torch.nn", "Module")).attr("_apply").attr("__code__")).release().ptr();
  PyFrameObject* frame = PyEval_GetFrame();
  return frame && owned(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame))).ptr() == code;
}

}  // namespace

void RecastWeights::add(const c10::Storage& storage) {
  storages_->try_emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl());
}

const py::object& RecastWeights::sharing_getter() {
  if (getter_) return getter_;
  return getter_ = py::cpp_function([storages = storages_] {
           std::erase_if(*storages, [](const auto& entry) { return entry.second.expired(); });
           return std::ranges::count_if(*storages, [](const auto& entry) {
             return !has_one_user(*entry.second._unsafe_get_target(), entry.second.use_count());
           });
         });
}

RecastScope::RecastScope(RecastWeights& weights, Recorder* recorder)
    : weights_(weights), recorder_(recorder), outer_(innermost_recast_scope) {
  if (!original_data_setter) {
    const py::object data = py::handle(object_named("torch._C", "TensorBase")).attr("__dict__")["data"];
    original_data_setter =
        std::exchange(reinterpret_cast<PyGetSetDescrObject*>(data.ptr())->d_getset->set, on_assignment);
  }
  innermost_recast_scope = this;
}

RecastScope::~RecastScope() { innermost_recast_scope = outer_; }

int RecastScope::on_assignment(PyObject* tensor, PyObject* value, void* closure) {
  RecastScope* scope = innermost_recast_scope;
  if (!scope || !value || !is_exactly_tensor(value) || !has_plain_functions(tensor))
    return original_data_setter(tensor, value, closure);
  const auto given = py::reinterpret_steal<py::object>(from_python([&] {
    const at::Tensor old = is_in_module_apply() ? scope->substitute(tensor_of(tensor), tensor_of(value)) : at::Tensor();
    return old.defined() ? wrap(old) : borrowed(value);
  }));
  return given ? original_data_setter(tensor, given.ptr(), closure) : -1;
}

at::Tensor RecastScope::substitute(const at::Tensor& tensor, const at::Tensor& value) {
  const RecordingPause pause;
  const auto found = std::ranges::find_if(widened_, [&](const auto& each) { return each.first.is_same(tensor); });
  if (found == widened_.end()) {
    if (owns_its_memory(tensor) && holds_every_value(value.scalar_type(), tensor.scalar_type()))
      widened_.emplace_back(tensor, tensor.variable_data());
    return {};
  }
  at::Tensor old = std::move(found->second);
  widened_.erase(found);
  // A weight that became an inference tensor would leave its budget.
  const bool is_alike = old.strides() == value.strides() && old.storage_offset() == value.storage_offset() &&
                        (old.is_inference() == value.is_inference() || is_paged(old));
  if (!is_alike || !owns_its_memory(old) || !owns_its_memory(value) || !same_bits(old, value)) return {};
  weights_.add(old.storage());
  if (recorder_) recorded_.push_back({recorder_->find(old).value_or(View{}), recorder_->find(value).value_or(View{})});
  return old;
}

bool RecastScope::are_lossless(const Tape& tape) const {
  std::vector<const Op*> makers(tape.buffers.size());
  std::vector<int> writes(tape.buffers.size());
  for (const Op& op : tape.ops) {
    for (const BufferId buffer : op.writes()) {
      makers[buffer] = &op;
      ++writes[buffer];
    }
  }
  // The view of which this one is a cast and nothing else, or null.
  const auto source_of = [&](const View* view) -> const View* {
    const Op* op = view && view->buffer >= 0 && writes[view->buffer] == 1 ? makers[view->buffer] : nullptr;
    return op && op->name == "_to_copy" && op->results[0] == *view ? op->args.data() : nullptr;
  };
  return std::ranges::all_of(recorded_, [&](const Recast& recast) {
    const View* wide = source_of(&recast.last);
    const View* first = source_of(wide);
    return first && *first == recast.old && writes[first->buffer] == 0 &&
           holds_every_value(torch_type(*wide), torch_type(*first));
  });
}

}  // namespace respool

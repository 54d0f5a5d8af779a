#include "frontend/results/output_template.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <unordered_map>

#include "engine/aten/tensors.h"

namespace respool {

int OutputTemplate::Part::traverse(visitproc visit, void* arg) const {
  Py_VISIT(constant.ptr());
  for (const std::vector<Part>* parts : {&items, &attributes, &slots}) {
    for (const Part& part : *parts) {
      if (const int status = part.traverse(visit, arg)) return status;
    }
  }
  return 0;
}

class OutputTemplate::Reader {
 public:
  Reader(const FlatArguments& arguments, const Snapshot& state, Recorder* recorder, FindValue find_value)
      : arguments_(arguments), state_(state), recorder_(recorder), find_value_(find_value) {
    for (PyObject* tensor : arguments.tensors) arguments_on_[storage_identity(tensor)].push_back(tensor);
  }

  Part read(PyObject* object, int depth) {
    constexpr int kDeepest = 64;
    Part part;
    if (!object) return part;
    if (const int index = arguments_.index_of(object); index >= 0) {
      part.source = Part::Source::Argument;
      part.index = index;
    } else if (state_.index_of(object) >= 0) {
      part.source = Part::Source::State;
      part.state = object;
      state_objects.push_back(object);
    } else if (const int value = find_value_(object); value >= 0) {
      read_value(object, value, part, depth + 1);
    } else if (const ObjectKind kind = holds_values(object) ? ObjectKind::Tuple : kind_of(object);
               (is_value(object) && !holds_values(object)) || kind == ObjectKind::Token || kind == ObjectKind::Class) {
      part.constant = borrowed(object);
    } else if (const auto [entry, is_new] = ids_.emplace(object, ids_.size()); !is_new) {
      part.source = Part::Source::Earlier;
      part.id = entry->second;
      if (open_tuples_.contains(object)) refuse("a tuple that contains itself");
    } else {
      part.id = entry->second;
      part.kind = kind;
      if (depth > kDeepest) {
        refuse("objects that are nested too deeply");
      } else if (kind == ObjectKind::Tensor) {
        read_tensor(object, part, depth + 1);
      } else {
        read_object(object, part, depth + 1);
      }
    }
    return part;
  }

  size_t made() const { return ids_.size(); }

  std::vector<PyObject*> state_objects;
  std::vector<Base> bases;
  std::vector<int> values_used;

 private:
  void refuse(const std::string& what) {
    FallbackReason reason{
        (recorder_ ? "it returns " : "it returns or stores ") + what + ", which respool cannot make again",
        "Return tensors in plain containers.",
        {}};
    if (!recorder_) throw FallbackReason(std::move(reason));
    recorder_->refuse(std::move(reason));
  }

  // A torch.Size counts as a value whatever is in it.
  bool holds_values(PyObject* object) const {
    if (recorder_ || !PyTuple_Check(object) || !is_value(object)) return false;
    const auto is_or_holds = [&](PyObject* item) { return find_value_(item) >= 0 || holds_values(item); };
    return std::ranges::any_of(items_of(object), is_or_holds);
  }

  void read_value(PyObject* object, int value, Part& part, int depth) {
    const auto [entry, is_new] = ids_.emplace(object, ids_.size());
    part = {.source = Part::Source::Value, .index = static_cast<size_t>(value), .id = entry->second};
    values_used.push_back(value);
    if (is_new && is_tensor_type(Py_TYPE(object))) read_attributes(object, part, depth);
  }

  void read_tensor(PyObject* object, Part& part, int depth) {
    const at::Tensor& tensor = tensor_of(object);
    if (!is_exactly_tensor(object) || !recorder_) return refuse(std::string("a new ") + Py_TYPE(object)->tp_name);
    part.source = Part::Source::Output;
    part.index = recorder_->add_output(tensor).value_or(0);
    part.inference = tensor.is_inference();
    const std::vector<PyObject*> older = older_tensors_on(storage_identity(object));
    if (!older.empty()) part.items = {read(older.back(), 0)};
    // Results on one new storage share its version counter.
    if (const auto [first, is_new] = first_on_storage_.emplace(storage_identity(object), object);
        !is_new && part.items.empty()) {
      part.items = {read(first->second, 0)};
    }
    if (tensor.is_view()) {
      part.creation = static_cast<uint8_t>(torch::autograd::impl::get_view_autograd_meta(tensor)->get_creation_meta());
      read_base(tensor, older, part);
    }
    if (older.empty() && !tensor.is_inference()) read_new_base(tensor, part);
    part.requires_grad = tensor.requires_grad();
    if (part.requires_grad && c10::GradMode::is_enabled()) refuse("a tensor that requires grad");
    if (tensor.is_leaf() && tensor.grad().defined()) refuse("a new tensor with a gradient");
    read_attributes(object, part, depth);
  }

  // A view of an argument or of the state is made as a view of that again.
  void read_base(const at::Tensor& view, const std::vector<PyObject*>& older, Part& part) {
    const auto found = std::ranges::find_if(older, [&](PyObject* candidate) {
      const at::Tensor& tensor = tensor_of(candidate);
      const at::TensorBase& base = tensor.is_view() ? tensor._base() : tensor;
      return base.is_same(view._base()) && tensor.dtype() == view.dtype() && tensor.key_set() == view.key_set() &&
             tensor.requires_grad() == view.requires_grad();
    });
    part.is_view = found != older.end();
    if (part.is_view) part.items = {read(*found, 0)};
  }

  void read_new_base(const at::Tensor& tensor, Part& part) {
    const at::TensorBase& base = tensor.is_view() ? tensor._base() : tensor;
    if (base.dtype() != tensor.dtype() || base.key_set() != tensor.key_set() || base.requires_grad() ||
        tensor.requires_grad())
      return;
    const auto [entry, is_new] = base_index_.emplace(base.unsafeGetTensorImpl(), bases.size());
    if (is_new) bases.push_back({layout_of(base)});
    part.base = entry->second;
    ++bases[part.base].users;
  }

  // The arguments and the state on a storage.
  std::vector<PyObject*> older_tensors_on(const void* storage) {
    std::vector<PyObject*> tensors = arguments_on_[storage];
    for (PyObject* tensor : state_.tensors_on(storage)) tensors.push_back(tensor);
    return tensors;
  }

  void read_entries(PyObject* dict, std::vector<Part>& parts, int depth) {
    for (PyObject* key : ordered_keys(dict)) {
      parts.push_back(read(key, depth));
      PyObject* value = PyDict_GetItemWithError(dict, key);  // the key's hash may be Python's
      if (PyErr_Occurred()) clear_error();
      if (!value) return refuse("a dict with a key that it cannot find");
      parts.push_back(read(value, depth));
    }
  }

  void read_attributes(PyObject* object, Part& part, int depth) {
    PyObject* attributes = dict_of(object);
    if (!attributes) return;
    if (arguments_.index_of(attributes) >= 0 || state_.index_of(attributes) >= 0 || ids_.contains(attributes) ||
        !attribute_dicts_.insert(attributes).second) {
      return refuse("an object that shares its __dict__");
    }
    read_entries(attributes, part.attributes, depth);
  }

  void read_object(PyObject* object, Part& part, int depth) {
    PyTypeObject* type = Py_TYPE(object);
    const bool is_dict = part.kind == ObjectKind::Dict && !is_defaultdict(object);
    const bool is_sequence = part.kind == ObjectKind::Tuple || part.kind == ObjectKind::List;
    if ((!is_dict && !is_sequence && part.kind != ObjectKind::Plain) || type->tp_finalize) {
      return refuse(std::string("a new ") + type->tp_name);
    }
    if (attribute_dicts_.contains(object)) return refuse("an object that shares its __dict__");
    part.source = Part::Source::New;
    part.constant = borrowed(as_object(type));
    if (part.kind == ObjectKind::Tuple) open_tuples_.insert(object);
    if (is_dict) read_entries(object, part.items, depth);
    for (Py_ssize_t i = 0; is_sequence && i < PySequence_Fast_GET_SIZE(object); ++i) {
      part.items.push_back(read(PySequence_Fast_GET_ITEM(object, i), depth));
    }
    open_tuples_.erase(object);
    read_attributes(object, part, depth);
    for_each_slot(object, [&](const char*, PyObject* value) { part.slots.push_back(read(value, depth)); });
  }

  const FlatArguments& arguments_;
  const Snapshot& state_;
  Recorder* recorder_;  // null for a script
  FindValue find_value_;
  std::unordered_map<PyObject*, size_t> ids_;
  std::unordered_map<const void*, std::vector<PyObject*>> arguments_on_;  // by storage
  std::unordered_map<const void*, PyObject*> first_on_storage_;
  std::unordered_map<const void*, int> base_index_;
  std::unordered_set<PyObject*> open_tuples_;
  std::unordered_set<PyObject*> attribute_dicts_;
};

class OutputTemplate::Builder {
 public:
  Builder(const OutputTemplate& result, const FlatArguments& arguments, Frame* frame, std::span<const View> outputs,
          std::span<const py::object> values)
      : arguments_(arguments),
        frame_(frame),
        outputs_(outputs),
        values_(values),
        bases_(result.bases_),
        made_(result.made_) {}

  py::object build(const Part& part) {
    switch (part.source) {
      case Part::Source::Constant:
        return part.constant;
      case Part::Source::State:
        return borrowed(part.state);
      case Part::Source::Argument:
        return borrowed(arguments_.objects[part.index]);
      case Part::Source::Earlier:
        return made_[part.id];
      case Part::Source::Output:
      case Part::Source::Value:
        made_[part.id] = part.source == Part::Source::Value ? values_[part.index] : build_tensor(part);
        fill_attributes(part);
        return made_[part.id];
      default:
        return build_object(part);
    }
  }

 private:
  py::object build_tensor(const Part& part) {
    std::optional<c10::InferenceMode> mode;
    if (part.inference != c10::InferenceMode::is_enabled()) mode.emplace(part.inference);
    const View& view = outputs_[part.index];
    const at::Tensor older = part.items.empty() ? at::Tensor() : tensor_of(build(part.items[0]).ptr());
    if (part.base < 0 || bases_[part.base].users == 1) {
      const at::Tensor tensor = tensor_beside(older, view);
      if (part.is_view && older.is_alias_of(tensor)) return view_of(older, tensor, part);
      if (part.requires_grad) tensor.unsafeGetTensorImpl()->set_requires_grad(true);
      return wrap(tensor);
    }
    at::Tensor& base = made_bases_[part.base];
    if (!base.defined()) {
      View layout = bases_[part.base].layout;
      layout.buffer = view.buffer;
      base = tensor_beside(older, layout);
    }
    return part.creation ? view_of(base, frame_->tensor(view), part) : wrap(base);
  }

  // Autograd must learn of a write through an alias of a tensor that it has saved.
  at::Tensor tensor_beside(const at::Tensor& older, const View& view) {
    at::Tensor tensor = frame_->tensor(view);
    if (older.defined() && !older.is_inference() && !tensor.is_inference()) {
      tensor.unsafeGetTensorImpl()->set_version_counter(older.unsafeGetTensorImpl()->version_counter());
    }
    return tensor;
  }

  static py::object view_of(const at::Tensor& base, const at::Tensor& like, const Part& part) {
    const at::Tensor view = base.as_strided(like.sizes(), like.strides(), like.storage_offset());
    if (view.is_view()) {
      torch::autograd::impl::get_view_autograd_meta(view)->set_creation_meta(
          static_cast<torch::autograd::CreationMeta>(*part.creation));
    }
    return wrap(view);
  }

  static void check(int status) {
    if (status != 0) throw py::error_already_set();
  }

  void fill(PyObject* dict, const std::vector<Part>& entries) {
    for (size_t i = 0; i < entries.size(); i += 2) {
      const py::object key = build(entries[i]);
      check((PyODict_Check(dict) ? PyODict_SetItem : PyDict_SetItem)(dict, key.ptr(), build(entries[i + 1]).ptr()));
    }
  }

  // The object is already among those that are made, since its attributes may lead back to it.
  void fill_attributes(const Part& part) {
    if (part.attributes.empty()) return;
    fill(owned(PyObject_GenericGetDict(made_[part.id].ptr(), nullptr)).ptr(), part.attributes);
  }

  // No `__new__` or `__init__` of a Python class runs: the recorded call ran them, and this copies what they left.
  py::object build_object(const Part& part) {
    auto* type = reinterpret_cast<PyTypeObject*>(part.constant.ptr());
    py::tuple arguments;
    if (part.kind == ObjectKind::Tuple) {
      py::tuple items(part.items.size());
      for (size_t i = 0; i < part.items.size(); ++i) items[i] = build(part.items[i]);
      arguments = py::make_tuple(items);
    }
    py::object object = made_[part.id] = owned(native_base(type)->tp_new(type, arguments.ptr(), nullptr));
    if (part.kind == ObjectKind::Dict) fill(object.ptr(), part.items);
    for (size_t i = 0; part.kind == ObjectKind::List && i < part.items.size(); ++i) {
      check(PyList_Append(object.ptr(), build(part.items[i]).ptr()));
    }
    fill_attributes(part);
    auto slot = part.slots.begin();
    for_each_slot(object.ptr(), [&](const char*, PyObject*& value) { value = build(*slot++).release().ptr(); });
    return object;
  }

  const FlatArguments& arguments_;
  Frame* frame_;
  std::span<const View> outputs_;
  std::span<const py::object> values_;
  const std::vector<Base>& bases_;
  std::vector<py::object> made_;
  std::unordered_map<int, at::Tensor> made_bases_;
};

OutputTemplate::OutputTemplate(PyObject* result, const FlatArguments& arguments, const Snapshot& state,
                               Recorder& recorder) {
  read({arguments, state, &recorder, [](PyObject*) { return -1; }}, result);
}

OutputTemplate::OutputTemplate(PyObject* result, const FlatArguments& arguments, const Snapshot& state,
                               FindValue find_value) {
  read({arguments, state, nullptr, find_value}, result);
}

void OutputTemplate::read(Reader reader, PyObject* result) {
  root_ = reader.read(result, 0);
  values_used_ = std::move(reader.values_used);
  bases_ = std::move(reader.bases);
  made_ = reader.made();
  state_ = std::move(reader.state_objects);
}

std::vector<py::object> OutputTemplate::hold_state() const {
  std::vector<py::object> held(state_.size());
  std::transform(state_.begin(), state_.end(), held.begin(), borrowed);
  return held;
}

py::object OutputTemplate::build(const FlatArguments& arguments, Frame& frame, const std::vector<View>& outputs) const {
  return Builder(*this, arguments, &frame, outputs, {}).build(root_);
}

py::object OutputTemplate::build(const FlatArguments& arguments, std::span<const py::object> values) const {
  return Builder(*this, arguments, nullptr, {}, values).build(root_);
}

}  // namespace respool

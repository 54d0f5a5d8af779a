#include "frontend/bindings/weights.h"

#include <ATen/ops/empty_like.h>
#include <pybind11/stl.h>

#include <set>

#include "engine/weights/loading.h"
#include "engine/weights/offload.h"
#include "frontend/budget/model_budget.h"
#include "frontend/cpython/torch_objects.h"
#include "frontend/cpython/translated.h"
#include "weights/blocks.h"

namespace respool {
namespace {

using weights::Fate;
using TensorPairs = std::vector<std::pair<py::object, py::object>>;

// `unpickle` takes a path, and returns (name, tensor, offset) as `describe_unpickled` takes them.
std::shared_ptr<weights::Checkpoint> open_checkpoint(const std::string& path, const py::object& unpickle) {
  const auto list_pickle = [&](const weights::File& file) {
    const py::gil_scoped_acquire locked;
    std::vector<weights::StoredTensor> tensors;
    for (const py::handle entry : unpickle(py::bytes(file.path()))) {
      auto [name, tensor, offset] = entry.cast<std::tuple<std::string, py::object, std::optional<uint64_t>>>();
      tensors.push_back(describe_unpickled(file, std::move(name), checked_tensor(tensor), offset));
    }
    return tensors;
  };
  return translated([&] {
    const py::gil_scoped_release unlocked;
    return std::make_shared<weights::Checkpoint>(path, list_pickle);
  });
}

py::dict shapes_in(const weights::Checkpoint& checkpoint) {
  py::dict shapes;
  for (const weights::StoredTensor& tensor : checkpoint.tensors()) shapes[py::str(tensor.name)] = tensor.shape;
  return shapes;
}

void rename_tensors(weights::Checkpoint& checkpoint, const std::map<std::string, std::string>& names) {
  translated([&] { checkpoint.rename(names); });
}

void chunk_tensors(weights::Checkpoint& checkpoint, const weights::Checkpoint::Chunks& chunks) {
  translated([&] { checkpoint.chunk(chunks); });
}

void descend_to(weights::Checkpoint& checkpoint, const std::vector<std::string>& wanted,
                const std::string& base_model) {
  translated([&] { checkpoint.descend(find_prefix(wanted, checkpoint, {.base_model = base_model})); });
}

// diffusers' GGUFParameter has GGUF's number for its type. bitsandbytes has a string under the same name.
const weights::ElementType* packing_of(const py::handle& tensor) {
  if (checked_tensor(tensor).scalar_type() != at::kByte) return nullptr;
  const py::object number = py::getattr(tensor, "quant_type", py::none());
  return py::isinstance<py::int_>(number) ? weights::gguf_type(number.cast<int64_t>()) : nullptr;
}

// A checkpoint, checked against a model.
class Load {
 public:
  // `slots` are respool._model.tensor_slots.Slot.
  Load(std::shared_ptr<weights::Checkpoint> checkpoint, const py::list& slots,
       std::map<std::string, std::string> renamed, std::string base_model, bool strict)
      : checkpoint_(std::move(checkpoint)) {
    translated([&] {
      for (const py::handle slot : slots) add(slot);
      const py::gil_scoped_release unlocked;
      assignment_ = assign(slots_, *checkpoint_, {std::move(renamed), std::move(base_model)}, strict);
    });
  }

  std::vector<std::string> unused() const {
    std::vector<std::string> names;
    names.reserve(assignment_.unused.size());
    for (const weights::StoredTensor* tensor : assignment_.unused) names.push_back(tensor->name);
    return names;
  }

  template <Fate kFate>
  std::vector<size_t> slots_with() const {
    std::vector<size_t> indices;
    for (size_t i = 0; i < slots_.size(); ++i) {
      if (assignment_.sources[i].fate == kFate) indices.push_back(i);
    }
    return indices;
  }

  // Returns (contents, is_written, is_rebound) for each slot, and the `extras` by name, for load hooks.
  // With `from_file`, what can stay in the file does: for the budget to read, or else mapped.
  py::tuple read(const std::string& device, bool move_all, const py::handle& ring, int threads,
                 const py::object& progress, const std::shared_ptr<ModelBudget>& budget, bool from_file,
                 const std::set<std::string>& extras) const {
    const Verbatim verbatim = !from_file ? Verbatim::Read : budget ? Verbatim::Skipped : Verbatim::Mapped;
    const auto report = [&](uint64_t done, uint64_t total) {
      const py::gil_scoped_acquire locked;
      if (PyErr_CheckSignals() != 0) throw py::error_already_set();
      if (!progress.is_none()) progress(done, total);
    };
    return translated([&] {
      LoadOptions options{c10::Device(device), move_all, checked_tensor(ring), threads, report, verbatim, !!budget};
      std::vector<Loaded> loaded;
      {
        const py::gil_scoped_release unlocked;
        for (const weights::Source& source : hand_over(extras, *checkpoint_, assignment_)) {
          const at::Tensor meta = meta_like(*source.tensor, source.form);
          options.extras.emplace_back(source, at::empty_like(meta, at::TensorOptions(at::kCPU)));
        }
        loaded = load_tensors(tensors_, slots_, assignment_.sources, options);
        if (budget) page(loaded, budget->device_budget(), from_file);
      }
      py::list by_slot;
      for (const Loaded& each : loaded) {
        by_slot.append(py::make_tuple(wrap(each.contents), each.is_written, each.is_rebound));
      }
      py::dict by_name;
      for (const auto& [source, tensor] : options.extras) by_name[py::str(source.tensor->name)] = wrap(tensor);
      return py::make_tuple(by_slot, by_name);
    });
  }

 private:
  void page(const std::vector<Loaded>& loaded, const std::shared_ptr<DeviceBudget>& device_budget,
            bool from_file) const {
    ModelTensors tensors;
    for (size_t i = 0; i < loaded.size(); ++i) {
      if (!loaded[i].is_rebound) continue;
      const at::Tensor& contents = loaded[i].contents;
      (slots_[i].role == weights::Role::Attribute ? tensors.followers : tensors.weights).push_back(contents);
      const weights::Source& source = assignment_.sources[i];
      // A file that is not held open could not be read once it is deleted.
      if (!from_file || !is_stored_verbatim(contents, source) || !source.tensor->file->is_held()) continue;
      tensors.stored[contents.storage().unsafeGetStorageImpl()] = {checkpoint_, source.tensor};
    }
    put_under_budget(tensors, device_budget);
  }

  void add(const py::handle& slot) {
    tensors_.push_back(checked_tensor(slot.attr("tensor")));
    slots_.push_back({.name = slot.attr("name").cast<std::string>(),
                      .role = static_cast<weights::Role>(slot.attr("role").cast<int>()),
                      .is_parameter = slot.attr("is_parameter").cast<bool>(),
                      .can_untie = slot.attr("can_untie").cast<bool>(),
                      .is_read = slot.attr("is_read").cast<bool>(),
                      .is_needed = slot.attr("is_needed").cast<bool>(),
                      .is_aliased = slot.attr("is_aliased").cast<bool>(),
                      .is_tile = slot.attr("is_tile").cast<bool>(),
                      .packing = packing_of(slot.attr("tensor"))});
    describe_tensor(tensors_.back(), slots_.back());
  }

  std::shared_ptr<weights::Checkpoint> checkpoint_;
  std::vector<at::Tensor> tensors_;
  std::vector<weights::Slot> slots_;
  weights::Assignment assignment_;
};

// Writes and rebinds (tensor, contents), and stores (dict, key, value), in one step, which Ctrl-C cannot split.
void commit(const TensorPairs& rebinds, const std::vector<std::tuple<py::dict, py::str, py::object>>& stores,
            const TensorPairs& writes) {
  translated([&] {
    if (!writes.empty()) {
      std::vector<std::pair<at::Tensor, at::Tensor>> pairs;
      pairs.reserve(writes.size());
      for (const auto& [tensor, contents] : writes) {
        pairs.emplace_back(checked_tensor(tensor), checked_tensor(contents));
      }
      const py::gil_scoped_release unlocked;
      write_in_place(pairs);
    }
    for (const auto& [tensor, contents] : rebinds) rebind(checked_tensor(tensor), checked_tensor(contents));
    for (const auto& [table, key, value] : stores) table[key] = value;
  });
}

}  // namespace

void add_weight_types(py::module_& module) {
  py::class_<weights::Checkpoint, std::shared_ptr<weights::Checkpoint>>(module, "Checkpoint", py::module_local())
      .def(py::init(&open_checkpoint))
      .def("path", [](const weights::Checkpoint& checkpoint) { return py::bytes(checkpoint.path()); })
      .def("shapes", &shapes_in)
      .def("rename", &rename_tensors)
      .def("chunk", &chunk_tensors)
      .def("descend_to", &descend_to);
  py::class_<Load>(module, "Load", py::module_local())
      .def(py::init<std::shared_ptr<weights::Checkpoint>, const py::list&, std::map<std::string, std::string>,
                    std::string, bool>())
      .def("unused", &Load::unused)
      .def("kept", &Load::slots_with<Fate::Kept>)
      .def("untied", &Load::slots_with<Fate::Untied>)
      .def("unfilled", &Load::slots_with<Fate::Unfilled>)
      .def("read", &Load::read);
  module.def("commit", &commit, py::arg("rebinds"), py::arg("stores"), py::arg("writes") = TensorPairs());
}

}  // namespace respool

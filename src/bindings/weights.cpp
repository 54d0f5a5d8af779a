#include "bindings/weights.h"

#include <pybind11/stl.h>

#include "bindings/model_budget.h"
#include "bindings/torch_objects.h"
#include "bindings/translated.h"
#include "engine/adoption.h"
#include "engine/loading.h"

namespace respool {
namespace {

using weights::Fate;

std::shared_ptr<weights::Checkpoint> open_checkpoint(const std::string& path) {
  return translated([&] {
    const py::gil_scoped_release unlocked;
    return std::make_shared<weights::Checkpoint>(path);
  });
}

std::vector<std::string> names_in(const weights::Checkpoint& checkpoint) {
  std::vector<std::string> names;
  names.reserve(checkpoint.tensors().size());
  for (const weights::StoredTensor& tensor : checkpoint.tensors()) names.push_back(tensor.name);
  return names;
}

// A checkpoint, checked against a model.
class Load {
 public:
  // `slots` are respool._slots.Slot.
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

  // With `from_file`, what can stay in the file does: for the budget to read, or else mapped.
  py::list read(const std::string& device, bool move_all, const py::handle& ring, int threads,
                const py::object& progress, const std::shared_ptr<ModelBudget>& budget, bool from_file) const {
    const Verbatim verbatim = !from_file ? Verbatim::Read : budget ? Verbatim::Skipped : Verbatim::Mapped;
    const auto report = [&](uint64_t done, uint64_t total) {
      const py::gil_scoped_acquire locked;
      if (PyErr_CheckSignals() != 0) throw py::error_already_set();
      if (!progress.is_none()) progress(done, total);
    };
    return translated([&] {
      const LoadOptions options{c10::Device(device), move_all, checked_tensor(ring), threads, report, verbatim};
      std::vector<at::Tensor> loaded;
      {
        const py::gil_scoped_release unlocked;
        loaded = load_tensors(tensors_, slots_, assignment_.sources, options);
        if (budget) page(loaded, budget->residency(), from_file);
      }
      py::list result;
      for (const at::Tensor& tensor : loaded) result.append(wrap(tensor));
      return result;
    });
  }

 private:
  void page(const std::vector<at::Tensor>& loaded, const std::shared_ptr<Residency>& residency, bool from_file) const {
    ModelTensors tensors;
    for (size_t i = 0; i < loaded.size(); ++i) {
      if (!loaded[i].defined()) continue;
      (slots_[i].role == weights::Role::Attribute ? tensors.followers : tensors.weights).push_back(loaded[i]);
      const weights::Source& source = assignment_.sources[i];
      if (!from_file || !is_stored_verbatim(loaded[i], source)) continue;
      tensors.stored[loaded[i].storage().unsafeGetStorageImpl()] = {checkpoint_, source.tensor};
    }
    put_under_budget(tensors, residency);
  }

  void add(const py::handle& slot) {
    tensors_.push_back(checked_tensor(slot.attr("tensor")));
    slots_.push_back({.name = slot.attr("name").cast<std::string>(),
                      .role = static_cast<weights::Role>(slot.attr("role").cast<int>()),
                      .is_parameter = slot.attr("is_parameter").cast<bool>(),
                      .can_untie = slot.attr("can_untie").cast<bool>()});
    describe_tensor(tensors_.back(), slots_.back());
  }

  std::shared_ptr<weights::Checkpoint> checkpoint_;
  std::vector<at::Tensor> tensors_;
  std::vector<weights::Slot> slots_;
  weights::Assignment assignment_;
};

// Rebinds (tensor, contents) and stores (dict, key, value) in one step, which Ctrl-C cannot split.
void commit(const std::vector<std::pair<py::object, py::object>>& rebinds,
            const std::vector<std::tuple<py::dict, py::str, py::object>>& stores) {
  translated([&] {
    for (const auto& [tensor, contents] : rebinds) rebind(checked_tensor(tensor), checked_tensor(contents));
    for (const auto& [table, key, value] : stores) table[key] = value;
  });
}

}  // namespace

void add_weight_types(py::module_& module) {
  py::class_<weights::Checkpoint, std::shared_ptr<weights::Checkpoint>>(module, "Checkpoint", py::module_local())
      .def(py::init(&open_checkpoint))
      .def("path", [](const weights::Checkpoint& checkpoint) { return py::bytes(checkpoint.path()); })
      .def("names", &names_in);
  py::class_<Load>(module, "Load", py::module_local())
      .def(py::init<std::shared_ptr<weights::Checkpoint>, const py::list&, std::map<std::string, std::string>,
                    std::string, bool>())
      .def("unused", &Load::unused)
      .def("untied", &Load::slots_with<Fate::Untied>)
      .def("unfilled", &Load::slots_with<Fate::Unfilled>)
      .def("read", &Load::read);
  module.def("commit", &commit);
}

}  // namespace respool

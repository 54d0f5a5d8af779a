#include "bindings/traps.h"

#include <array>

#include "bindings/torch_objects.h"

namespace respool {
namespace {

constexpr std::array<const char*, 6> kMethods = {"tolist",         "numpy",           "data_ptr",
                                                 "const_data_ptr", "untyped_storage", "storage_offset"};

// The C function behind a method is swapped, not the class's attribute: the guards would take that for a change.
struct Patch {
  PyMethodDef* definition = nullptr;
  PyCFunction original = nullptr;
};

std::array<Patch, kMethods.size()> patches;
int threads_recording = 0;
thread_local Traps* armed = nullptr;

template <size_t kIndex, typename... Arguments>
PyObject* trapped(PyObject* self, Arguments... arguments) {
  if (armed) armed->spring(kMethods[kIndex], tensor_of(self));
  using Method = PyObject* (*)(PyObject*, Arguments...);
  return reinterpret_cast<Method>(reinterpret_cast<void*>(patches[kIndex].original))(self, arguments...);
}

template <size_t kIndex>
void install(const py::handle& tensor_class) {
  const py::object method = py::getattr(tensor_class, kMethods[kIndex], py::none());
  if (Py_TYPE(method.ptr()) != &PyMethodDescr_Type) return;
  PyMethodDef* definition = reinterpret_cast<PyMethodDescrObject*>(method.ptr())->d_method;
  patches[kIndex] = {definition, definition->ml_meth};
  definition->ml_meth =
      definition->ml_flags & METH_KEYWORDS
          ? reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(trapped<kIndex, PyObject*, PyObject*>))
          : trapped<kIndex, PyObject*>;
}

template <size_t... kIndices>
void install_all(std::index_sequence<kIndices...>) {
  static const py::handle tensor_class = py::object(py::module_::import("torch._C").attr("TensorBase")).release();
  (install<kIndices>(tensor_class), ...);
}

}  // namespace

Traps::Traps(Recorder& recorder, std::function<Site()> locate) : recorder_(recorder), locate_(std::move(locate)) {
  if (threads_recording++ == 0) install_all(std::make_index_sequence<kMethods.size()>());
  armed = this;
}

Traps::~Traps() {
  armed = nullptr;
  if (--threads_recording > 0) return;
  for (const Patch& patch : patches) {
    if (patch.definition) patch.definition->ml_meth = patch.original;
  }
}

void Traps::spring(std::string_view method, const at::Tensor& tensor) {
  if (recorder_.inside_op()) return;
  if (method == "tolist") return recorder_.note_read(tensor);
  recorder_.refuse({"it reaches a tensor's memory through ." + std::string(method) + "()",
                    "Move that code into a small module of its own: the modules around it then replay.", locate_()});
}

}  // namespace respool

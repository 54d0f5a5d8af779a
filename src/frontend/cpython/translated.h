#pragma once

#include "frontend/cpython/errors.h"
#include "frontend/cpython/torch_objects.h"
#include "weights/error.h"

namespace respool {

// Runs `body`, and raises its errors as torch would, or as respool.CheckpointError.
template <typename Body>
auto translated(Body&& body) {
  try {
    return body();
  } catch (const weights::Error& error) {
    // A path need not be UTF-8.
    const py::object message = owned(PyUnicode_DecodeFSDefault(("respool: " + std::string(error.what())).c_str()));
    PyErr_SetObject(py::module_::import("respool").attr("CheckpointError").ptr(), message.ptr());
  } catch (...) {
    raise_in_python(std::current_exception());
  }
  throw py::error_already_set();
}

inline const at::Tensor& checked_tensor(const py::handle& object) {
  if (!is_tensor_type(Py_TYPE(object.ptr()))) throw py::type_error("expected a tensor");
  return tensor_of(object.ptr());
}

}  // namespace respool

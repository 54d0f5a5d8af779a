#include "frontend/cpython/dynamo.h"

namespace respool {

// Looked up, since an import could run a hook.
py::object compiler_hooks() {
  return py::handle(PyDict_GetItemString(PyImport_GetModuleDict(), "torch._C")).attr("_dynamo").attr("eval_frame");
}

// The interpreter's hook alone does not tell: it is there for all threads, and a failed compile leaves it for good.
bool is_compiling() {
  return _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) != _PyEval_EvalFrameDefault &&
         !compiler_hooks().attr("get_eval_frame_callback")().is_none();
}

}  // namespace respool

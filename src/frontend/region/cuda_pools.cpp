#include "frontend/region/cuda_pools.h"

#include <pybind11/pybind11.h>

#include "frontend/cpython/errors.h"

namespace respool {
namespace {

namespace py = pybind11;

using PoolId = std::pair<uint64_t, uint64_t>;

// Looked up, since an import could run a hook.
py::object torch_function(const char* name) {
  return py::handle(PyDict_GetItemString(PyImport_GetModuleDict(), "torch._C")).attr(name);
}

// Calls a function of torch._C. The engine runs without the GIL.
template <typename Result = void, typename... Args>
Result call_torch(const char* name, Args... args) {
  const py::gil_scoped_acquire gil;
  try {
    const py::object result = torch_function(name)(args...);
    if constexpr (!std::is_void_v<Result>) return result.cast<Result>();
  } catch (const py::error_already_set&) {
    translate_python_error();
    throw;
  }
}

// Torch counts a reference to a pool for each `begin`. One is kept for as long as this lives.
class Pool final : public MemoryPool {
 public:
  explicit Pool(int device) : device_(device), id_(call_torch<PoolId>("_graph_pool_handle")) {
    Pool::begin();
    call_torch("_cuda_endAllocateToPool", device_, id_);
  }
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  ~Pool() override {
    if (!Py_IsInitialized()) return;
    const py::gil_scoped_acquire gil;
    const py::error_scope pending;  // a model can be freed while an exception unwinds
    try {
      torch_function("_cuda_releasePool")(device_, id_);  // reading its error would run the handlers of signals
    } catch (const std::exception&) {                     // the device has failed, which the next op reports
    }
  }

  void begin() override { call_torch("_cuda_beginAllocateCurrentThreadToPool", device_, id_); }

  void end() override {
    call_torch("_cuda_endAllocateToPool", device_, id_);
    call_torch("_cuda_releasePool", device_, id_);
  }

 private:
  int device_;
  PoolId id_;
};

}  // namespace

std::shared_ptr<MemoryPools> make_cuda_pools() {
  return std::make_shared<MemoryPools>(
      [](int device) -> std::shared_ptr<MemoryPool> {
        const bool is_native = call_torch<std::string>("_cuda_getAllocatorBackend") == "native";
        return is_native ? std::make_shared<Pool>(device) : nullptr;
      },
      [] { call_torch("_cuda_emptyCache"); });
}

}  // namespace respool

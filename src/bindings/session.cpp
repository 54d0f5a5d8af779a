#include "bindings/session.h"

#include <map>

namespace respool {
namespace {

// A Python object that the engine, which runs without the GIL, may call and release.
class Foreign {
 public:
  explicit Foreign(py::object object) : object_(std::move(object)) {}
  Foreign(const Foreign&) = delete;
  Foreign& operator=(const Foreign&) = delete;
  ~Foreign() {
    const PyGILState_STATE state = PyGILState_Ensure();
    object_.release().dec_ref();
    PyGILState_Release(state);
  }

  template <typename Use>
  auto with_gil(Use&& use) const {
    const py::gil_scoped_acquire gil;
    try {
      return use(object_);
    } catch (py::error_already_set& error) {
      const std::string text = py::str(error.value());
      // The engine takes an error for a plan that failed. Ctrl-C must reach the user all the same.
      if (error.matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
      throw std::runtime_error(text);
    }
  }

 private:
  py::object object_;
};

class PythonPool final : public MemoryPool {
 public:
  explicit PythonPool(py::object pool) : pool_(std::move(pool)) {}

  void begin() override { call("begin"); }
  void end() override { call("end"); }

 private:
  void call(const char* method) const {
    pool_.with_gil([&](const py::object& pool) { pool.attr(method)(); });
  }

  Foreign pool_;
};

class PythonPools final : public MemoryPools {
 public:
  explicit PythonPools(py::object module) : module_(std::move(module)) {}

  std::shared_ptr<MemoryPool> scratch(int device) override {
    return module_.with_gil([&](const py::object& module) {
      std::shared_ptr<MemoryPool> pool = scratch_[device].lock();
      if (!pool) scratch_[device] = pool = std::make_shared<PythonPool>(module.attr("Pool")(device));
      return pool;
    });
  }

  std::shared_ptr<MemoryPool> permanent(int device) override {
    return module_.with_gil(
        [&](const py::object& module) { return std::make_shared<PythonPool>(module.attr("permanent_pool")(device)); });
  }

  void empty_cache() override {
    module_.with_gil([](const py::object& module) { module.attr("empty_cache")(); });
  }

 private:
  Foreign module_;
  std::map<int, std::weak_ptr<MemoryPool>> scratch_;  // by device; it goes with the last graph
};

}  // namespace

Session::Session(const py::object& pools) : pools(std::make_shared<PythonPools>(pools)) {}

}  // namespace respool

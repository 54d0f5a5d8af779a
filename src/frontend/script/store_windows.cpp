#include "frontend/script/store_windows.h"

#include <algorithm>

#include "base/names.h"

namespace respool {
namespace {

thread_local StoreWindows* windows_of_thread = nullptr;

StoreLog::Window stores_to(PyObject* object) {
  static const auto* const items = new StoreLog::Window(std::make_shared<Stores>(Stores{.items = true}));
  if (!object) return nullptr;
  if (PyDict_Check(object)) return any_store();
  return PyList_Check(object) || PySet_Check(object) || is_deque(object) ? *items : nullptr;
}

bool is_buffer(PyObject* object) { return object && PyObject_CheckBuffer(object) && !PyBytes_Check(object); }

// NumPy's `out` may be a tuple.
bool holds_buffer(PyObject* argument) {
  return is_buffer(argument) || (PyTuple_Check(argument) && std::ranges::any_of(items_of(argument), is_buffer));
}

StoreLog::Window stores_of_line(PyFrameObject* frame) {
  const py::object code = owned(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  const std::shared_ptr<const CodeInfo> info = CodeInfo::of(reinterpret_cast<PyCodeObject*>(code.ptr()));
  const auto found = info->stores.find(info->line_at(frame));
  if (found == info->stores.end()) return nullptr;
  return {info, &found->second};
}

}  // namespace

StoreWindows::StoreWindows(StoreLog& log, Tracer& tracer)
    : log_(log), tracer_(tracer), outer_(std::exchange(windows_of_thread, this)) {
  tracer_.on_python_event = [this](PyFrameObject* frame, int event) { on_event(frame, event); };
}

StoreWindows::~StoreWindows() {
  tracer_.on_python_event = nullptr;
  windows_of_thread = outer_;
  log_.open(nullptr);
}

// With no other thread, the log need not look until the end.
void StoreWindows::open(c10::function_ref<StoreLog::Window()> window_among_threads) {
  if (tracer_.recorder().inside_op()) return log_.open(nullptr);
  log_.open(is_only_thread() ? any_store() : window_among_threads());
}

void StoreWindows::on_event(PyFrameObject* frame, int event) {
  if (event == PyTrace_CALL) callers_.push_back(log_.window());
  if (event == PyTrace_CALL || event == PyTrace_LINE) {
    open([&] { return stores_of_line(frame); });
  } else if (event == PyTrace_RETURN && !callers_.empty()) {
    log_.open(std::move(callers_.back()));
    callers_.pop_back();
  }
}

StoreWindows::Scope::Scope(c10::function_ref<StoreLog::Window()> stores) : windows_(windows_of_thread) {
  if (!windows_) return;
  outer_ = windows_->log_.window();
  windows_->open(stores);
}

StoreWindows::Scope::~Scope() {
  if (windows_) windows_->log_.open(std::move(outer_));
}

StoreLog::Window any_store() {
  static const auto* const window = new StoreLog::Window(std::make_shared<Stores>(Stores{.anything = true}));
  return *window;
}

StoreLog::Window buffer_stores() {
  static const auto* const window = new StoreLog::Window(std::make_shared<Stores>(Stores{.buffers = true}));
  return *window;
}

StoreLog::Window stores_of_call(PyObject* callable, std::string_view name, PyObject* arguments, PyObject* keywords) {
  if (is_one_of(name, {"setattr", "delattr"})) return any_store();
  if (PyType_Check(callable) || is_one_of(name, {"get", "items", "keys", "values", "isinstance"})) return nullptr;
  PyObject* self = PyCFunction_Check(callable) ? PyCFunction_GET_SELF(callable) : nullptr;
  if (auto window = stores_to(self)) return window;
  if (auto window = stores_to(Py_SIZE(arguments) > 0 ? PyTuple_GET_ITEM(arguments, 0) : nullptr)) return window;
  const py::object named = keywords ? owned(PyDict_Values(keywords)) : py::list();
  const bool has_buffer = is_buffer(self) || std::ranges::any_of(items_of(arguments), holds_buffer) ||
                          std::ranges::any_of(items_of(named.ptr()), holds_buffer);
  return has_buffer ? buffer_stores() : nullptr;
}

StoreLog::Window stores_of_slot(PyObject* wrapper) {
  const py::object name = py::handle(wrapper).attr("__name__");
  return starts_with_one_of(text_of(name.ptr()), {"__set", "__del", "__i"}) ? any_store() : nullptr;
}

bool is_only_thread() {
  PyThreadState* own = PyThreadState_Get();
  return PyInterpreterState_ThreadHead(own->interp) == own && !PyThreadState_Next(own);
}

}  // namespace respool

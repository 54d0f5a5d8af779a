#include "frontend/device/device_audit.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>

namespace respool {
namespace {

std::vector<DeviceAudit*> open_audits;

PyFrameObject* as_frame(const py::object& frame) { return reinterpret_cast<PyFrameObject*>(frame.ptr()); }

py::object code_of_frame(const py::object& frame) {
  return owned(reinterpret_cast<PyObject*>(PyFrame_GetCode(as_frame(frame))));
}

}  // namespace

DeviceAudit::DeviceAudit(std::vector<py::str> skipped_folders) : skipped_folders_(std::move(skipped_folders)) {
  open_audits.push_back(this);
  hold_factory_traps();
}

void DeviceAudit::close() {
  if (std::erase(open_audits, this) > 0) release_factory_traps();
}

py::list DeviceAudit::rows() const {
  py::list rows;
  for (const auto& [site, tally] : tallies_) {
    const auto& [code, line, factory] = site;
    rows.append(py::make_tuple(tally.code, line, factory->name, factory->takes_default, tally.count));
  }
  return rows;
}

bool DeviceAudit::skips(const PyCodeObject& code) const {
  return std::ranges::any_of(skipped_folders_, [&](const py::str& folder) {
    return PyUnicode_Tailmatch(code.co_filename, folder.ptr(), 0, PY_SSIZE_T_MAX, -1) == 1;
  });
}

py::object DeviceAudit::calling_frame() const {
  py::object frame = borrowed(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame && skips(*reinterpret_cast<PyCodeObject*>(code_of_frame(frame).ptr()))) {
    frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(as_frame(frame))));
  }
  return frame;
}

void DeviceAudit::note(const Factory& factory) {
  // Making a frame object can start a collection, whose finalizers would let another thread close an audit.
  const bool collects = PyGC_Disable() != 0;
  const auto resume = c10::make_scope_exit([&] {
    if (collects) PyGC_Enable();
  });
  for (DeviceAudit* audit : open_audits) {
    const py::object frame = audit->calling_frame();
    const py::object code = frame ? code_of_frame(frame) : py::none();
    Tally& tally = audit->tallies_[{code.ptr(), frame ? PyFrame_GetLineNumber(as_frame(frame)) : 0, &factory}];
    tally.code = code;
    ++tally.count;
  }
}

bool is_auditing() { return !open_audits.empty(); }

}  // namespace respool

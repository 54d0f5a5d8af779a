#include "frontend/region/detached_entries.h"

#include "frontend/guards/state_reader.h"

namespace respool {

bool DetachedEntries::detach(PyObject* module) {
  const py::object entry = borrowed(PyDict_GetItem(dict_of(module), entry_attribute()));
  if (!entry || !is_entry(entry.ptr()) || !entry.attr("inner").is_none()) return false;
  entries_.push_back(entry);
  PyDict_DelItem(dict_of(module), entry_attribute());
  return true;
}

void DetachedEntries::attach_all() {
  for (const py::object& entry : std::exchange(entries_, {})) {
    const py::object module = entry.attr("module");
    if (!module.is_none()) PyDict_SetDefault(dict_of(module.ptr()), entry_attribute(), entry.ptr());
  }
}

}  // namespace respool

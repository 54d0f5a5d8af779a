#include "frontend/guards/dict_watcher.h"

#include <array>

namespace respool::dict_log {
namespace {

struct Change {
  PyObject* dict;
  bool freed;
  bool operator==(const Change&) const = default;
};

std::array<Change, 1 << 13> ring;
uint64_t written = 0;
uint64_t handed_out = 0;  // the last position that a reader was given

}  // namespace

#if PY_VERSION_HEX >= 0x030c0000

bool watch(PyObject* dict) {
  static const int watcher = [] {
    const int id = PyDict_AddWatcher([](PyDict_WatchEvent event, PyObject* changed, PyObject*, PyObject*) {
      const Change change{changed, event == PyDict_EVENT_DEALLOCATED};
      const bool repeats = written > handed_out && ring[(written - 1) % ring.size()] == change;
      if (!repeats) ring[written++ % ring.size()] = change;
      return 0;
    });
    if (id < 0) clear_error();  // other libraries have taken all the watchers
    return id;
  }();
  // From 3.13 on, an object's attributes can change without its dict being told.
  const bool shares_values = PY_VERSION_HEX >= 0x030d0000 && reinterpret_cast<PyDictObject*>(dict)->ma_values;
  return watcher >= 0 && !shares_values && PyDict_Watch(watcher, dict) == 0;
}

const uint64_t* version_of(PyObject*) { return nullptr; }

#else

bool watch(PyObject*) { return false; }

const uint64_t* version_of(PyObject* dict) { return &reinterpret_cast<PyDictObject*>(dict)->ma_version_tag; }

#endif

uint64_t end() { return handed_out = written; }

bool read(uint64_t position, const std::function<void(PyObject*, bool)>& visit) {
  if (written - position > ring.size()) return false;
  for (; position < written; ++position) visit(ring[position % ring.size()].dict, ring[position % ring.size()].freed);
  return true;
}

}  // namespace respool::dict_log

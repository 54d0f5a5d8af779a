#pragma once

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "frontend/cpython/python.h"
#include "frontend/device/factories.h"

namespace respool {

// Counts the factory calls of all threads that give no device, until it is closed.
class DeviceAudit {
 public:
  // A call belongs to the innermost frame whose file is in none of these folders.
  explicit DeviceAudit(std::vector<py::str> skipped_folders);
  DeviceAudit(const DeviceAudit&) = delete;
  DeviceAudit& operator=(const DeviceAudit&) = delete;
  ~DeviceAudit() { close(); }

  void close();
  // A tuple for each site: (code object or None, line, factory, whether that takes the default, count).
  py::list rows() const;

  // Counts a call that this thread is making, in every open audit.
  static void note(const Factory& factory);

 private:
  struct Tally {
    py::object code;
    int64_t count = 0;
  };

  bool skips(const PyCodeObject& code) const;
  py::object calling_frame() const;

  std::vector<py::str> skipped_folders_;
  std::map<std::tuple<PyObject*, int, const Factory*>, Tally> tallies_;  // by code, line and factory
};

bool is_auditing();

}  // namespace respool

#pragma once

#include <cstdint>
#include <functional>

#include "frontend/cpython/python.h"

// A log of the changes to watched dicts, so that a guard need not visit the ones that stayed the same.
// It needs Python 3.12's dict watchers. Python 3.11 has a version in each dict instead.
namespace respool::dict_log {

// Returns false if this dict's changes cannot be logged.
bool watch(PyObject* dict);

// A number that is new whenever the dict has changed, or null where Python keeps none.
const uint64_t* version_of(PyObject* dict);

// The position of the next change.
uint64_t end();

struct Change {
  PyObject* dict;
  bool freed;
  const PyThreadState* thread;
  bool operator==(const Change&) const = default;
};

// Visits each change from a position on. Returns false if the log no longer reaches that far.
bool read(uint64_t position, const std::function<void(const Change&)>& visit);

}  // namespace respool::dict_log

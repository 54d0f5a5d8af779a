#pragma once

#include "frontend/region/invocation.h"

// A call may put its results into a dict that it is given, as sentence-transformers' modules do. To plans and scripts
// such stores are part of the result, and are made once the call is done. That covers new keys at the end, and tensors
// that take the place of tensors, in the dicts and UserDicts that are themselves arguments.
namespace respool {

// The dict arguments of a call, with what they hold when this is made.
class DictArguments {
 public:
  DictArguments(PyObject* args, PyObject* kwargs);

  // For each dict, what has been stored in it since. Nothing if one has changed in another way.
  std::optional<std::vector<py::dict>> stores() const;
  void take_back(const std::vector<py::dict>& stores) const;
  void make(const std::vector<py::dict>& stores) const;

 private:
  std::vector<py::dict> dicts_;
  std::vector<py::dict> before_;
};

// The keys under which a region's calls store. Only these are ever taken back, since any other may be another thread's.
class StoredKeys {
 public:
  bool empty() const { return !keys_; }
  // After a call that has changed its arguments. True if it has stored under keys that are new. A key counts if it is
  // among the `names` that the code has spelt out, or holds tensors.
  bool learn(const DictArguments& dicts, const py::set& names);
  bool covers(const std::vector<py::dict>& stores) const;

 private:
  py::object keys_;  // a set
  int lessons_ = 0;
};

// A call whose Python takes its stores back, and returns them beside its result.
class DeferringCall {
 public:
  DeferringCall(const Invocation& call, const StoredKeys& keys);
  DeferringCall(const DeferringCall&) = delete;
  DeferringCall& operator=(const DeferringCall&) = delete;
  // If an error has come after the Python ran, this makes its stores.
  ~DeferringCall();

  const Invocation& invocation() const { return deferring_; }
  // Makes the stores that the invocation has returned, and returns its result.
  py::object finish(const py::object& returned);

 private:
  DictArguments dicts_;
  Invocation deferring_;
  std::vector<py::dict> taken_back_;
};

}  // namespace respool

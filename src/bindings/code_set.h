#pragma once

#include <map>
#include <memory>
#include <vector>

#include "bindings/python.h"
#include "tape/tape.h"

namespace respool {

// What a code object can name, read once from its bytecode.
struct CodeInfo {
  py::object code;
  py::set globals;
  py::set attributes;  // with its string constants, which getattr may be given
  py::set imports;
  int32_t file;
  bool is_model;  // it is not from torch, respool or the standard library

  static std::shared_ptr<const CodeInfo> of(PyCodeObject* code);
};

// "model.py:212", with the file's whole path. Empty for a site that is not known.
std::string describe(Site site);

// Files under these folders are not the model's. The first match decides; a folder marked false is an exception.
void set_library_folders(std::vector<std::pair<std::string, bool>> folders);

// The Python code that ran during a call, each with the globals that it ran in.
class CodeSet {
 public:
  struct Member {
    std::shared_ptr<const CodeInfo> info;
    py::object globals;
  };

  const CodeInfo& add(PyFrameObject* frame);
  void add(const CodeSet& other);

  bool ran(PyObject* code) const;
  bool contains(const CodeSet& other) const;
  const std::vector<Member>& members() const { return members_; }

  // Where the model's own code starts.
  Site entry() const;
  // The line that most likely changes the attribute or variable of this name: one that assigns it, or else names it.
  Site find(PyObject* name) const;

 private:
  std::vector<Member> members_;                              // in the order of first use
  std::map<std::pair<PyObject*, PyObject*>, size_t> index_;  // by code and globals
};

}  // namespace respool

#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "frontend/cpython/python.h"
#include "tape/tape.h"

namespace respool {

// What some code may store to.
struct Stores {
  std::vector<py::object> names;  // of attributes, globals and cells
  bool items = false;             // of any container but a dict
  bool buffers = false;           // the bytes of any array
  bool entries = false;           // of any dict
  bool anything = false;
};

// What a code object can name, read once from its bytecode.
struct CodeInfo {
  struct Use {
    enum class Role : uint8_t {
      Global,
      Attribute,
      Text,  // a string constant that looks like a name
      Cell,
    };
    py::object name;
    Role role;
    bool assigns;
    int line;  // -1 if it has none
  };

  py::object code;
  std::vector<Use> uses;
  int32_t file;
  bool is_model;             // it is not from torch, respool or the standard library
  bool matches_collections;  // with a `case` for a sequence or a mapping
  std::set<int>
      keyed_dict_reads;  // the offsets at which it reads a `__dict__` only to look up a name that it spells out
  std::set<int> whole_dict_reads;  // the lines that read one in any other way
  // Slicing a ModuleList runs Module.__init__. That only fills a new module, and names all of torch's bookkeeping.
  bool fills_module;
  std::vector<int> lines;               // by instruction
  std::vector<bool> is_handled;         // by instruction: the model's own code would see an error there
  bool calls_hooks;                     // it is the part of a module's call that runs its hooks and its forward
  std::set<int> number_identity_tests;  // the lines on which `is` has a literal number for an operand
  std::set<int> with_entries;           // the offsets at which a `with` calls `__enter__`, from Python 3.14 on
  std::set<int> item_stores;            // the lines that assign to an item
  std::map<int, Stores> stores;         // by line

  int line_at(PyFrameObject* frame) const {
    const int offset = PyFrame_GetLasti(frame);
    return offset < 0 ? PyFrame_GetLineNumber(frame) : lines[offset / 2];
  }

  bool handles_error_at(PyFrameObject* frame) const {
    const int offset = PyFrame_GetLasti(frame);
    return offset >= 0 && offset / 2 < std::ssize(is_handled) && is_handled[offset / 2];
  }

  static std::shared_ptr<const CodeInfo> of(PyCodeObject* code);
};

// "model.py:212", with the file's whole path. Empty for a site that is not known.
std::string describe(Site site);

// Files under these folders are not the model's. The first match decides; a folder marked false is an exception.
void set_library_folders(std::vector<std::pair<std::string, bool>> folders);
bool is_library(const std::string& file);

// The lines of Python that ran during a call. While the guards hold, the same lines would run again, so what other
// lines name does not matter.
class ExecutedCode {
 public:
  struct Member {
    std::shared_ptr<const CodeInfo> info;
    py::object globals;
    std::set<int> lines;     // that ran
    std::vector<bool> seen;  // the instructions whose lines are among those

    // The names that those lines use in one role.
    void collect(CodeInfo::Use::Role role, py::set& names) const;
  };

  // Returns the index of the frame's member.
  size_t add(PyFrameObject* frame);
  void add_line(size_t member, PyFrameObject* frame);
  void add_computed_name(PyObject* name) { computed_names_.add(py::handle(name)); }
  void add_module(PyObject* name) { modules_.add(py::handle(name)); }
  void add_operator(const std::string& name) { operators_.add(py::str(name)); }
  void add_dict_read(PyObject* owner);
  void add_getter(PyObject* getter);
  void add(const ExecutedCode& other);

  bool ran(PyObject* code) const;
  // The line that the frame is on.
  bool has_run_line(PyFrameObject* frame) const;
  bool contains(const ExecutedCode& other) const;
  const std::vector<Member>& members() const { return members_; }
  // Every name that may have been looked up on an object.
  py::set attribute_names() const;
  // The attribute names that the model's own code spells out.
  py::set model_attribute_names() const;
  // The keys that were looked up in sys.modules.
  const py::set& modules() const { return modules_; }
  // The names of the operators whose Python kernels have run.
  const py::set& operators() const { return operators_; }
  // True if any of the object's attributes may have been reached without its name.
  bool has_read_dict_of(PyObject* owner) const;

  // The getters of torch's settings that were called.
  const std::vector<py::object>& getters() const { return getters_; }

  // Where the model's own code starts.
  Site entry() const;
  // The line that most likely changes the attribute or variable of this name: one that assigns it, or else names it.
  Site find(PyObject* name) const;
  // True if a line that ran assigns to the name, or names it and assigns to an item.
  bool may_assign(PyObject* name) const;
  // A line that ran and asks whether something `is` a number.
  std::optional<Site> number_identity_test() const;

 private:
  bool has_getter(PyObject* getter) const;

  std::vector<Member> members_;                              // in the order of first use
  std::map<std::pair<PyObject*, PyObject*>, size_t> index_;  // by code and globals
  py::set computed_names_;
  py::set modules_;
  py::set operators_;
  // A class or a Python module; or else, marked true, the class of an instance, which may be new in each call.
  std::map<std::pair<PyObject*, bool>, py::object> dict_owners_;
  std::vector<py::object> getters_;
};

}  // namespace respool

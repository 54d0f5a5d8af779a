#pragma once

#include <optional>
#include <vector>

#include "frontend/effects/edits.h"
#include "frontend/guards/snapshot.h"
#include "frontend/results/output_template.h"
#include "frontend/script/call_mode.h"

// A script is the calls that a model's Python made into torch, with sizes and numbers as values. No op needs a shape
// rule: sizes are read from real tensors as the script runs, and ATen makes its own choices at each size.
namespace respool {

// The place of a value among those of one run. Each is written once.
using Register = int32_t;

// How to make an argument.
struct Operand {
  enum class Kind : uint8_t { Constant, Value, Sequence, Slice };
  Kind kind = Kind::Constant;
  py::object constant;  // or the type of a sequence
  Register source = -1;
  std::vector<Operand> items;

  template <typename Self, typename Visitor>
  static void for_each_source(Self& self, const Visitor& visit) {
    if (self.kind == Kind::Value) visit(self.source);
    for (auto& item : self.items) for_each_source(item, visit);
  }
};

py::object build_operand(const Operand& operand, std::span<const py::object> values);

// What a result must be like, and where its parts go. A result that does not fit is a failed guard.
struct Pattern {
  enum class Kind : uint8_t {
    Equal,       // to the constant
    Number,      // of the constant's type
    NewTensor,   // of the constant's type and none of the operands, since Python could have asked with `is`
    SameTensor,  // as the register has
    Sequence,    // of the constant's type, with as many items
  };
  Kind kind = Kind::Equal;
  py::object constant;
  Register target = -1;
  std::vector<Pattern> items;

  template <typename Self, typename Visitor>
  static void for_each(Self& self, const Visitor& visit) {
    visit(self);
    for (auto& item : self.items) for_each(item, visit);
  }
};

struct Instruction {
  enum class Kind : uint8_t {
    Pin,       // gives its operand, which Python has used in a way that a script cannot follow
    Compute,   // calls a pure function of numbers
    Layout,    // calls a method that tells of a tensor's layout
    Property,  // reads a C property of a tensor
    Call,
    ToList,
    GetItem,
    SetItem,
  };
  Kind kind = Kind::Call;
  py::object function;
  std::vector<Operand> operands;
  py::object keywords;  // the names of the last operands; may be null
  Pattern result;
  Site site;
  int32_t mode = 0;
  int32_t ops = 0;          // on the tape of the recorded call
  int32_t fusible_ops = 0;  // of those
  bool may_join = true;     // a segment
  bool may_write = false;   // to one of its tensors
  bool may_draw = false;
  bool may_surprise = false;       // it did neither, but perhaps only since a tensor was empty or a rate was 0
  bool needs_mode = false;         // even to read a layout
  int32_t segment = -1;            // that starts here
  std::vector<Register> releases;  // the values that nothing after it needs
  // A guard on what was read from a tensor. The script for another outcome can go on from here.
  bool is_branch = false;
  bool reads_data = false;      // it gives Python a value from a tensor
  std::vector<Register> alive;  // at a branch: the tensors that Python still had, which that script may need

  bool is_guard() const { return result.kind == Pattern::Kind::Equal; }

  template <typename Visitor>
  void for_each_source(const Visitor& visit) const {
    for (const Operand& operand : operands) Operand::for_each_source(operand, visit);
    Pattern::for_each(result, [&](const Pattern& part) {
      if (part.kind == Pattern::Kind::SameTensor) visit(part.target);
    });
  }

  template <typename Visitor>
  void for_each_target(const Visitor& visit) const {
    Pattern::for_each(result, [&](const Pattern& part) {
      if (part.kind != Pattern::Kind::SameTensor && part.target >= 0) visit(part.target);
    });
  }
};

// A run of instructions that one program can stand for. It ends with a run of ops that may fuse, so the segments of
// a model's layers come out alike.
struct Segment {
  size_t end;                     // one past its last instruction
  int32_t form;                   // equal for segments that do the same to their inputs, as those of each layer do
  std::vector<Register> inputs;   // in the order of their first use
  std::vector<Register> outputs;  // what it makes and later instructions need
};

// A number of the state that is a value of the script.
struct Variable {
  NumberSlot slot;
  Register source;
  std::optional<Operand> stored;  // what the call leaves there
};

// The first registers have the objects of the arguments' structure, and the next its numbers.
struct Script {
  // The head comes first. It reads only numbers and the arguments' layouts, and runs no op.
  std::vector<Instruction> instructions;
  size_t head = 0;
  std::vector<Register> passed_numbers;  // those of the head, and of the call, that the body needs
  std::vector<Register> outputs;         // what the body makes for the outcome and the variables
  std::vector<bool> is_in_head;          // by register

  std::vector<std::pair<Register, PyObject*>> state;  // borrowed; alive while the guards hold
  std::vector<Variable> variables;
  std::vector<CallMode> modes;  // the first is the caller's
  std::vector<Segment> segments;
  // For each register, the last instruction that needs it: their count if it is an output, and -1 if nothing.
  std::vector<int64_t> last_uses;
  std::vector<Edit> edits;
  std::optional<OutputTemplate> outcome;  // see ObjectContents::outcome
  Register registers = 0;
  int64_t op_count = 0;
  bool reads_floats = false;  // from tensors; those are seldom the same twice
  bool has_effects = false;   // the recorded call wrote to an argument or to state, or drew numbers
};

// For the result of `tolist`: in a mock run, the values that were recorded.
py::object with_recorded_values(py::object list, const Recorder& recorder);

// Orders a script that has just been written, frees its values early and finds its segments.
void finish_script(Script& script, Register inputs);

}  // namespace respool

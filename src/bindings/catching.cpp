#include "bindings/catching.h"

#include <algorithm>
#include <span>

#include "bindings/bytecode.h"
#include "tape/names.h"

namespace respool {
namespace {

// A row of a code object's exception table, in byte offsets.
struct TryRange {
  int start;
  int end;
  int handler;
};

// A row is four numbers: start, length and handler in two-byte units, and a stack depth. Each number is in groups of
// six bits, the highest first, and bit 6 says that another group follows.
std::vector<TryRange> exception_table(PyCodeObject* code) {
  std::vector<int> numbers;
  int number = 0;
  for (const char byte :
       std::string_view(PyBytes_AS_STRING(code->co_exceptiontable), PyBytes_GET_SIZE(code->co_exceptiontable))) {
    number = number << 6 | (byte & 63);
    if (!(byte & 64)) numbers.push_back(2 * std::exchange(number, 0));
  }
  std::vector<TryRange> table;
  for (size_t i = 0; i + 3 < numbers.size(); i += 4) {
    table.push_back({numbers[i], numbers[i] + numbers[i + 1], numbers[i + 2]});
  }
  return table;
}

class Handlers {
 public:
  explicit Handlers(PyCodeObject* code) : code_(code), table_(exception_table(code)) {
    if (table_.empty()) return;
    for_each_instruction(code, [&](int opcode, int argument, int offset) {
      if (opcode != CACHE) instructions_.push_back({opcode, argument, offset});
    });
  }

  const std::vector<TryRange>& table() const { return table_; }

  // Follows an error outwards from this handler.
  bool may_catch(int handler) const {
    for (size_t depth = 0; handler >= 0 && depth <= table_.size(); ++depth, handler = handler_of(handler)) {
      if (!lets_pass(handler)) return true;
    }
    return false;
  }

 private:
  struct Instruction {
    int opcode;
    int argument;
    int offset;
  };

  int handler_of(int offset) const {
    const auto row =
        std::ranges::find_if(table_, [&](const TryRange& r) { return r.start <= offset && offset < r.end; });
    return row == table_.end() ? -1 : row->handler;
  }

  // The clauses of one statement share the handler that cleans up after them, and end by raising again unless one of
  // them takes everything.
  bool lets_pass(int handler) const {
    const auto first = std::ranges::lower_bound(instructions_, handler, {}, &Instruction::offset);
    if (first == instructions_.end() || first->opcode != PUSH_EXC_INFO) return true;  // the compiler's own
    if (first[1].opcode == WITH_EXCEPT_START) return !py::handle(code_->co_names).contains("suppress");
    const int cleanup = handler_of(handler);
    bool raises_again = false;
    for (auto at = first; at != instructions_.end(); ++at) {
      const bool matches = at->opcode == CHECK_EXC_MATCH || at->opcode == CHECK_EG_MATCH;
      if ((!matches && at->opcode != RERAISE) || handler_of(at->offset) != cleanup) continue;
      if (matches && !names_only_other_errors({first, at})) return false;
      raises_again |= !matches && at->argument == 0;
    }
    return raises_again;
  }

  // For instructions that end with a clause's classes: whether no op raises those because of its data.
  bool names_only_other_errors(std::span<const Instruction> before) const {
    const bool is_tuple = before.back().opcode == BUILD_TUPLE;
    const size_t count = is_tuple ? before.back().argument : 1;
    before = before.first(before.size() - (is_tuple ? 1 : 0));
    return std::ranges::all_of(before.last(std::min(count, before.size())), [&](const Instruction& load) {
      return load.opcode == LOAD_GLOBAL &&
             is_one_of(text_of(PyTuple_GET_ITEM(code_->co_names, load.argument >> 1)),
                       {"AttributeError", "ImportError", "KeyError", "KeyboardInterrupt", "ModuleNotFoundError",
                        "NameError", "NotImplementedError", "OSError", "StopIteration", "TypeError"});
    });
  }

  PyCodeObject* code_;
  std::vector<TryRange> table_;
  std::vector<Instruction> instructions_;
};

}  // namespace

Catching::Catching(PyCodeObject* code) {
  const Handlers handlers(code);
  for (const TryRange& row : handlers.table()) {
    if (handlers.may_catch(row.handler)) ranges_.emplace_back(row.start, row.end);
  }
}

bool Catching::covers(int offset) const {
  return std::ranges::any_of(ranges_,
                             [&](const auto& range) { return range.first <= offset && offset < range.second; });
}

}  // namespace respool

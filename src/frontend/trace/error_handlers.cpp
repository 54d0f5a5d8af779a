#include "frontend/trace/error_handlers.h"

#include <algorithm>
#include <array>
#include <set>

#include "frontend/cpython/bytecode.h"

namespace respool {
namespace {

class Handlers {
 public:
  explicit Handlers(PyCodeObject* code) {
    for_each_instruction(code, [&](int opcode, int argument, int offset) {
      all_.resize(offset / 2, {EXTENDED_ARG});
      all_.push_back({opcode, argument, PyCode_Addr2Line(code, offset)});
    });
    const char* next = PyBytes_AS_STRING(code->co_exceptiontable);
    const char* const end = next + PyBytes_GET_SIZE(code->co_exceptiontable);
    const auto number = [&] {  // six bits a byte, and a seventh that says whether more follow
      int value = *next & 63;
      while (*next++ & 64) value = value << 6 | (*next & 63);
      return value;
    };
    while (next < end) {
      const int start = number();
      const int count = number();
      const int target = number();
      number();  // the depth of the stack
      for (int i = start; i < start + count; ++i) all_[i].target = target;
    }
  }

  std::vector<bool> find() const {
    std::vector<bool> is_handled(all_.size());
    for (int handler = 0; handler < std::ssize(all_); ++handler) {
      if (all_[handler].opcode != PUSH_EXC_INFO) continue;  // the compiler's own handlers only raise again
      std::set<int> lines;
      const bool is_blind = is_blind_finally(handler, lines);
      for (int i = 0; i < std::ssize(all_); ++i) {
        if (is_blind ? lines.contains(all_[i].line) : is_under(i, handler)) is_handled[i] = true;
      }
    }
    return is_handled;
  }

 private:
  struct Instruction {
    int opcode;
    int argument = 0;
    int line = -1;
    int target = -1;  // where an error leads
  };

  bool is_under(int instruction, int handler) const {
    while (instruction >= 0 && all_[instruction].target != handler) instruction = all_[instruction].target;
    return instruction >= 0;
  }

  bool is_assigned_under(int handler, int variable) const {
    for (int i = 0; i < std::ssize(all_); ++i) {
      const auto [opcode, argument, line, target] = all_[i];
      bool assigns = opcode == STORE_FAST && argument == variable;
#ifdef STORE_FAST_STORE_FAST
      assigns |= (opcode == STORE_FAST_STORE_FAST || opcode == STORE_FAST_LOAD_FAST) && argument >> 4 == variable;
      assigns |= opcode == STORE_FAST_STORE_FAST && (argument & 15) == variable;
#endif
      if (assigns && is_under(i, handler)) return true;
    }
    return false;
  }

  static bool branches(int opcode) {
#if PY_VERSION_HEX >= 0x030c0000
    constexpr std::array kJumps{POP_JUMP_IF_FALSE, POP_JUMP_IF_TRUE, POP_JUMP_IF_NONE, POP_JUMP_IF_NOT_NONE, FOR_ITER};
#else
    constexpr std::array kJumps{POP_JUMP_FORWARD_IF_FALSE,
                                POP_JUMP_FORWARD_IF_TRUE,
                                POP_JUMP_FORWARD_IF_NONE,
                                POP_JUMP_FORWARD_IF_NOT_NONE,
                                JUMP_IF_FALSE_OR_POP,
                                JUMP_IF_TRUE_OR_POP,
                                FOR_ITER};
#endif
    return std::ranges::count(kJumps, opcode) > 0;
  }

  static bool loads_variable(int opcode) {
#ifdef LOAD_FAST_BORROW
    if (opcode == LOAD_FAST_BORROW) return true;
#endif
#ifdef LOAD_FAST_CHECK
    if (opcode == LOAD_FAST_CHECK) return true;
#endif
    return opcode == LOAD_FAST;
  }

  // Such a `finally` branches only on variables that its `try` leaves alone. After an error it would take back what the
  // call has done to Python's state, as it did when it was recorded, and a replay has done nothing to that.
  bool is_blind_finally(int handler, std::set<int>& lines) const {
    const int cleanup = all_[handler].target;
    const Instruction* last = nullptr;
    for (int i = handler + 1; i < std::ssize(all_); ++i) {
      const int opcode = all_[i].opcode;
      if (cleanup < 0 || !is_under(i, cleanup) || opcode == CACHE || opcode == EXTENDED_ARG) continue;
#ifdef TO_BOOL
      if (opcode == TO_BOOL) continue;
#endif
      const bool drops_error = !last && opcode == POP_TOP;
      if (drops_error || opcode == WITH_EXCEPT_START || opcode == CHECK_EXC_MATCH || opcode == CHECK_EG_MATCH ||
          (branches(opcode) &&
           (!last || !loads_variable(last->opcode) || is_assigned_under(handler, last->argument)))) {
        return false;
      }
      last = &all_[i];
      if (last->line >= 0) lines.insert(last->line);
    }
    return last && last->opcode == RERAISE;  // and so it does not return
  }

  std::vector<Instruction> all_;
};

}  // namespace

std::vector<bool> find_handled_instructions(PyCodeObject* code) {
  return PyBytes_GET_SIZE(code->co_exceptiontable) > 0 ? Handlers(code).find() : std::vector<bool>();
}

}  // namespace respool

#include <algorithm>

#include "plan/passes.h"

namespace respool {
namespace {

// A plan holds its constants for good, so each is bounded, and so is their sum.
constexpr int64_t kLargestConstant = 4 << 20;
constexpr int64_t kAllConstants = 16 << 20;

// A round may unfix as little as one link of a chain, so there could be as many rounds as ops.
constexpr int kMaxRounds = 48;

class Folder {
 public:
  explicit Folder(const Tape& tape) : tape_(tape), fixed_(tape.buffers.size()) {
    std::vector<bool> written(fixed_.size());
    for (const Op& op : tape.ops) {
      for (BufferId b : op.writes()) written[b] = true;
    }
    for (size_t b = 0; b < fixed_.size(); ++b) {
      const Buffer& buffer = tape.buffers[b];
      fixed_[b] = buffer.kind == Buffer::Kind::Constant ||
                  (written[b] && !buffer.outlives_call() && buffer.bytes <= kLargestConstant);
    }
    for (int round = 1;; ++round) {
      const std::vector<bool> before = fixed_;
      unfix_some();
      if (fixed_ == before) break;
      if (round >= kMaxRounds) unfix_connected(before);
    }
  }

  bool is_fixed(BufferId b) const { return fixed_[b]; }

  bool folds(const Op& op) const {
    const auto all_fixed = [&](const std::vector<BufferId>& buffers) {
      return std::all_of(buffers.begin(), buffers.end(), [&](BufferId b) { return fixed_[b]; });
    };
    return !op.traits.random && !op.traits.collective && all_fixed(op.reads()) && all_fixed(op.writes());
  }

 private:
  // A buffer is not constant if an op that stays writes it, or reads it before its last write.
  void unfix_some() {
    std::vector<bool> used(fixed_.size());
    int64_t held = 0;
    for (const Op& op : tape_.ops) {
      const bool stays = !folds(op);
      for (BufferId b : op.writes()) fixed_[b] = fixed_[b] && !stays && !used[b];
      if (!stays) continue;
      for (BufferId b : op.reads()) {
        if (!fixed_[b] || used[b] || tape_.buffers[b].kind == Buffer::Kind::Constant) continue;
        used[b] = true;
        held += tape_.buffers[b].bytes;
        fixed_[b] = held <= kAllConstants;
      }
    }
  }

  // Unfixes all that later rounds could: whatever is connected to the last round's losses by ops that folded before it.
  void unfix_connected(const std::vector<bool>& before) {
    std::vector<std::vector<BufferId>> neighbours(fixed_.size());
    for (const Op& op : tape_.ops) {
      std::vector<BufferId> buffers = op.reads();
      for (BufferId b : op.writes()) buffers.push_back(b);
      std::erase_if(buffers, [&](BufferId b) { return tape_.buffers[b].kind == Buffer::Kind::Constant; });
      if (!std::ranges::all_of(buffers, [&](BufferId b) { return before[b]; })) continue;
      for (BufferId b : buffers) {
        neighbours[b].push_back(buffers[0]);
        neighbours[buffers[0]].push_back(b);
      }
    }
    std::vector<BufferId> lost;
    for (BufferId b = 0; b < std::ssize(fixed_); ++b) {
      if (before[b] && !fixed_[b]) lost.push_back(b);
    }
    for (size_t i = 0; i < lost.size(); ++i) {
      for (BufferId b : neighbours[lost[i]]) {
        if (fixed_[b]) lost.push_back(b);
        fixed_[b] = false;
      }
    }
  }

  const Tape& tape_;
  std::vector<bool> fixed_;
};

}  // namespace

Tape fold_constants(Tape& tape) {
  const Folder folder(tape);
  Tape prologue{tape.buffers, {}};
  std::vector<Op> kept;
  for (Op& op : tape.ops) {
    if (folder.folds(op)) {
      op.traits.host_read = op.traits.may_raise = false;
      prologue.ops.push_back(std::move(op));
      continue;
    }
    for (BufferId b : op.reads()) {
      if (!folder.is_fixed(b)) continue;
      tape.buffers[b].kind = Buffer::Kind::Constant;
      prologue.buffers[b].escapes = true;
    }
    kept.push_back(std::move(op));
  }
  tape.ops = std::move(kept);
  remove_dead_ops(prologue);
  return prologue;
}

}  // namespace respool

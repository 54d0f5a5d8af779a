#pragma once

#include <cstddef>

namespace respool {

// Chooses by their times among the ways to run a plan: its steps, and then graphs on more and more streams.
class GraphChoice {
 public:
  struct Terms {
    size_t steps = 0;
    // A graph is known to pay, so times do not decide: other work on the device can stretch any of them.
    bool graph_is_sure = false;
    bool has_budget = false;
  };

  // Times are in microseconds.
  GraphChoice(double time_of_steps, const Terms& terms) : terms_(terms), best_(time_of_steps) {}

  bool is_worth_capturing() const {
    return terms_.steps >= kMinSteps && (terms_.graph_is_sure || best_ < kLongStep * static_cast<double>(terms_.steps));
  }

  // True if a graph with this time is to replace the way before it.
  bool offer(double time) {
    // More streams take more workspaces, and under a budget a graph's pool displaces weights.
    const bool costs_memory = has_graph_ || terms_.has_budget;
    const bool wins = (terms_.graph_is_sure && !has_graph_) || time < best_ * (costs_memory ? kWorthMemory : 1);
    if (wins) best_ = time;
    has_graph_ |= wins;
    return wins;
  }

  double best_time() const { return best_; }

 private:
  // A graph saves a microsecond or two a step. With steps this long that is not worth holding its pool.
  static constexpr double kLongStep = 40;
  // With fewer steps, the copies in and out cost more launches than the graph saves.
  static constexpr size_t kMinSteps = 4;
  static constexpr double kWorthMemory = 0.98;

  Terms terms_;
  double best_;
  bool has_graph_ = false;
};

}  // namespace respool

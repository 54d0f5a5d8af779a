#pragma once

#include <functional>
#include <memory>

#include "base/forks.h"

namespace respool::stream {

// Threads that start jobs in the order in which they were posted, and finish them all before they are destroyed.
// A fork waits for the jobs that have been posted, and its child starts threads of its own.
class Workers {
 public:
  // A job is given the index of its thread, and must not throw.
  using Job = std::function<void(int)>;

  explicit Workers(int count);
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers();

  void post(Job job);

 private:
  class Team;

  void forget_parents_team();

  ForkSafeMutex mutex_;
  int count_;
  std::unique_ptr<Team> team_;
};

}  // namespace respool::stream

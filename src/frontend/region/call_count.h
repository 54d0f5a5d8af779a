#pragma once

#include <cstdint>

namespace respool {

// Tells whether any other thread has been in the call of a region since it was made. The GIL guards the counts.
class CallCount {
 public:
  // Counts a thread's outermost call, for a scope.
  class Entry {
   public:
    explicit Entry(bool is_outermost) : count_(is_outermost) {
      running_ += count_;
      started_ += count_;
    }
    Entry(const Entry&) = delete;
    Entry& operator=(const Entry&) = delete;
    ~Entry() { running_ -= count_; }

   private:
    int count_;
  };

  bool is_still_alone() const { return was_alone_ && started_ == started_before_; }

 private:
  static inline int64_t running_ = 0;
  static inline int64_t started_ = 0;

  bool was_alone_ = running_ == 1;
  int64_t started_before_ = started_;
};

}  // namespace respool

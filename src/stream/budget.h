#pragma once

#include "stream/meter.h"
#include "stream/needs.h"
#include "stream/pager.h"

namespace respool::stream {

// What a call takes of a device, at the least.
struct Minimum {
  int64_t weights = 0;  // the ring, and those that are too small to stream
  int64_t activations = 0;
  int64_t libraries = 0;  // their code and handles, and a margin. Other processes can distort it.

  int64_t certain() const { return weights + activations; }
  int64_t total() const { return certain() + libraries; }
};

// Divides an amount of a device's memory between weights and all else. The weights get what the calls leave, and
// what a call needs is measured while they have the least. Calls take turns; any thread may call the rest.
class Budget {
 public:
  // A module that is called from outside.
  struct Caller {
    Needs needs;
    Needs replay_needs;    // a fused plan has fewer temporaries
    int64_t began = -1;    // the pager's position at its last call
    int64_t replays = 0;   // of its last calls in a row
    int64_t patience = 2;  // replays before the next call is expected to be one
    int64_t calls = 0;
    int64_t uploaded = 0;  // by the last of them
  };

  struct Usage {
    Pager::Usage pager;
    int64_t fixed = 0;
    int64_t activations = 0;  // that are allowed for now
    int64_t libraries = 0;
    int64_t peak = 0;
  };

  Budget(int64_t bytes, std::unique_ptr<Meter> meter, std::unique_ptr<Link> link, HostTerms host, Pager::Spill spill);

  int64_t bytes() const { return bytes_; }
  Pager& pager() { return pager_; }
  // The bytes of the model's that are on the device without the pager.
  void set_fixed(int64_t bytes);

  // The minimum for these weights, before any is added.
  Minimum minimum_for(std::span<const Candidate> paged, int64_t fixed) const;
  // The minimum for a call of this size, if one has been measured.
  std::optional<Minimum> minimum_for(const Caller& caller, const CallSize& size) const;

  void begin(Caller& caller, CallSize size);
  // Tells the budget that the call does not replay whole.
  void before_python();
  // Between ops: evicts weights if the call has taken more than was foreseen.
  void watch();
  // Returns the call's minimum if it was measured.
  std::optional<Minimum> end(bool completed);
  // The call ran out of memory, so the caller's next ones start from the smallest arena.
  void distrust();

  // For the rest of the call, frees bytes for work that is done `instead` of its activations or `beside` them.
  // False if the budget does not have them.
  bool make_room(int64_t instead, int64_t beside);
  // The call is about to take this many more bytes, as later calls of its kind will. Evicts weights if need be.
  void expect(int64_t bytes);
  // Sets memory aside for the pool of CUDA graphs, for as long as the result lives. Null if there is none to spare.
  std::shared_ptr<void> claim_for_graphs();

  Usage usage() const;

 private:
  struct Call {
    Caller* caller = nullptr;
    CallSize size;
    int64_t since = 0;     // the position from which uses count as recent
    int64_t baseline = 0;  // what the allocator would hold without the call
    int64_t need = 0;      // if it runs its Python
    int64_t reserve = 0;   // the most that any recent call needs
    int64_t peak = 0;
    int64_t uploaded = 0;
    bool measures = false;
    bool expects_replay = false;
    bool ran_python = false;
    std::optional<int64_t> outside;  // what neither the allocator nor the arena had at its start
  };

  int64_t graphs() const;
  int64_t unforeseen() const;
  int64_t allowance() const;
  int64_t taken(const Meter::Reading& reading) const;
  int64_t outside() const;
  Minimum minimum(int64_t activations) const;
  int64_t recent_need(int64_t since) const;
  int64_t sample();
  void arrange(bool giving_way = false);

  mutable ForkSafeMutex mutex_;
  int64_t bytes_;
  std::unique_ptr<Meter> meter_;
  Pager pager_;
  int64_t fixed_ = 0;

  std::optional<Call> call_;
  const void* last_caller_ = nullptr;
  std::vector<std::pair<int64_t, int64_t>> needs_;  // of recent calls by position, each less than those before it
  std::weak_ptr<int64_t> graphs_;

  int64_t first_slack_ = 0;  // what the allocator held for no tensor and could not give back, before any call
  int64_t slack_ = 0;        // that slack, when the allocator was last trimmed
  int64_t libraries_ = 0;
  bool untidy_ = false;  // the last call left more than its own activations in the allocator
  Usage usage_;
};

}  // namespace respool::stream

#pragma once

#include <deque>
#include <mutex>

#include "base/forks.h"
#include "stream/placement.h"
#include "stream/ring.h"
#include "stream/uploader.h"

namespace respool::stream {

// What a pager may do with the host's memory.
struct HostTerms {
  int64_t pin_limit = kUnlimited;
  bool is_devices = false;  // the device's memory is the host's, so a resident weight has no second copy
};

// Brings weights to a device when they are needed, and prefetches those that it can foresee. Its arena holds the
// resident weights, the staging in which compressed ones arrive, and the ring. Any thread may call it.
class Pager {
 public:
  // Memory outside the arena, for an op whose weights do not fit in the ring together.
  using Spill = std::function<std::shared_ptr<char>(int64_t bytes)>;

  // Why a weight is used. Only calls teach the order and prefetch.
  enum class Phase : uint8_t { Idle, Probing, Calling };

  struct Usage {
    int64_t weights = 0;   // all of them
    int64_t resident = 0;  // those with a place of their own
    int64_t arena = 0;
    int64_t ring = 0;  // of the arena, with the staging
    int64_t pinned = 0;
    int64_t uploaded = 0;  // ever, as the link has carried them
    int64_t spilled = 0;   // ever
  };

  Pager(std::unique_ptr<Link> link, HostTerms host, Spill spill);

  // The order of adding is the first guess at the order of use.
  WeightId add(std::shared_ptr<HostCopy> host);
  void remove(WeightId weight);

  // The address at which `queue` finds the weight until it is released. `reuse` is roughly how often the op uses
  // each element, or 0 if unknown.
  char* acquire(WeightId weight, Stream queue, double reuse = 0);
  // On the thread that acquired it. `written` is true if it may have been.
  void release(WeightId weight, Stream queue, bool written);

  // The weight's address if it is resident, or null.
  char* home_of(WeightId weight) const;
  // Brings the weight's host copy up to date and unpins it, so that it can pass to another owner.
  void hand_over(WeightId weight);
  // For a GPU. An address through which the weight can be read and written until its next use: on the device if it
  // is there, else on the host. The last few of those are pinned whatever the limit, until the next call.
  char* lend(WeightId weight, Stream queue);
  // For the CPU. From now on the weight is written in its host copy, at any time, and each use checks for that.
  void share(WeightId weight);

  void set_phase(Phase phase);
  // The count of uses so far.
  int64_t position() const;

  // The least that the arena can do with.
  int64_t smallest_arena() const;

  // Lays the arena out within `capacity`, for the weights that were used from position `since` on. If it is within
  // that already, only for a gain. It waits for the device, and does nothing while a weight is held. Weights that
  // are `giving_way` to another model are expected back, and stay pinned when they come.
  void arrange(int64_t capacity, int64_t since, bool giving_way = false);
  // Gives back the arena and all pinned memory, until the next `arrange`.
  void close();

  Usage usage() const;

 private:
  // A job of the compressing threads.
  struct Compression {
    std::atomic<bool> stop = false;
    std::atomic<bool> is_done = false;
    std::unique_ptr<Compressed> result;  // null if it does not pay
  };

  struct Weight {
    std::shared_ptr<HostCopy> host;  // null once it is removed
    int64_t footprint = 0;           // on the device
    double reuse = 1;
    int64_t last_use = -1;
    int64_t next_use = -1;  // the latest that is expected and has been prepared for

    char* home = nullptr;
    char* place = nullptr;  // where it is or is arriving: at home, in the ring or spilled
    std::shared_ptr<char> spilled;
    std::shared_ptr<Upload> upload;
    std::optional<Stream> ready_for;  // a stream that has waited for the upload
    Event sent;                       // the link has read the host copy
    Event done;                       // its last user is done with its place in the ring
    Stream done_on = nullptr;

    std::vector<ThreadId> holders;
    bool edited = false;            // perhaps, on the device and not on the host
    std::vector<char> when_shared;  // its bytes on the device, if an op was using them at that moment
    bool pinned = false;
    bool gave_way = false;

    std::shared_ptr<Compression> compression;
    int64_t uploads_before_compressing = 0;
    int edits = 0;
  };

  struct Demand {
    std::vector<WeightId> order;
    std::vector<Candidate> candidates;
  };

  // In pager.cpp: what happens to one weight.
  void hold(Weight& weight);
  void let_go(Weight& weight, ThreadId holder = current_thread());
  void drop_lost_holds();
  void note_use(WeightId weight);
  void prepare_anew();
  bool fetch(WeightId weight, bool now);
  void spill(Weight& weight, Stream queue);
  void start_upload(Weight& weight, char* place);
  void prefetch();
  void drop(Weight& weight);
  void finish_work();

  // In host_side.cpp: where a streamed weight's bytes are kept.
  static int compressing_threads();
  void prepare_host_copy(WeightId weight);
  int64_t room_to_pin() const { return host_.pin_limit - uploader_->ring_bytes() - usage_.pinned; }
  void pin(Weight& weight);
  void unpin(Weight& weight);
  void start_compressing(WeightId weight);
  void stop_compressing(Weight& weight);
  void take_compressed();
  void before_edit(Weight& weight);
  void give_up_host_copy(Weight& weight);
  void read_ahead();

  // In edits.cpp: how the host copy and the device's are kept the same.
  void write_back(Weight& weight);
  void download(Weight& weight, Stream queue);
  bool differs_from_file(const Weight& weight, Stream queue);
  char* current_address(Weight& weight);
  void pin_for_loan(WeightId weight);
  void end_loans(size_t kept);

  // In arrange.cpp: the layout of the arena.
  Demand demand_since(int64_t since) const;
  void lay_out(const Demand& demand, const Placement& placement, bool giving_way);
  char* compact();
  void place_ring(char* start);

  mutable ForkSafeMutex mutex_;
  std::unique_ptr<Link> link_;
  HostTerms host_;
  Spill spill_;
  std::vector<Weight> weights_;
  std::vector<WeightId> unused_ids_;
  std::unique_ptr<Uploader> uploader_;
  std::vector<Stream> queues_;  // that have used the arena

  std::vector<WeightId> compressing_;
  Workers compressors_{compressing_threads()};
  Workers file_advice_{1};
  int64_t advised_until_ = 0;  // a position

  Forecast forecast_;
  int64_t prepared_until_ = 0;  // a position
  Phase phase_ = Phase::Idle;
  bool has_lent_ = false;       // a host copy, since the last upload
  std::deque<WeightId> loans_;  // lent, and pinned beyond the limit; the oldest first
  int holds_ = 0;
  int64_t forks_ = fork_count();
  int64_t held_bytes_ = 0;  // of streamed weights
  int64_t together_ = 0;    // the most that several have come to in a call

  Ring ring_;
  char* ring_start_ = nullptr;
  int64_t staging_ = 0;
  Usage usage_;
  bool pinning_failed_ = false;                     // since the last layout
  mutable int64_t smallest_arena_ = -1;             // if it is known
  std::pair<int64_t, int64_t> considered_{-1, -1};  // the last capacity and count of uses that changed nothing
};

}  // namespace respool::stream

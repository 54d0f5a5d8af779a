#pragma once

#include <array>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <vector>

#include "stream/host_copy.h"
#include "stream/link.h"
#include "stream/workers.h"

namespace respool::stream {

// One weight on its way to the device.
class Upload {
 public:
  // Waits until all its pieces have been handed to the link, and returns the event of the last. Throws if one failed.
  Event issued();
  bool is_issued();
  // Drops the pieces that have not been started. When this returns, the others have been handed to the link.
  Event cancel();

 private:
  friend class Uploader;

  std::mutex mutex_;
  std::condition_variable changed_;
  int waiting_ = 0;  // pieces
  int running_ = 0;
  bool cancelled_ = false;
  Event last_;
  std::exception_ptr error_;
};

// Uploads pinned memory as it is. Threads pass all else, pageable memory and files, through a small pinned ring.
class Uploader {
 public:
  // The ring is made on first use, and pinned if it fits in `pin_limit`.
  Uploader(Link& link, int64_t pin_limit);
  Uploader(const Uploader&) = delete;
  Uploader& operator=(const Uploader&) = delete;
  ~Uploader();

  // `from` must stay as it is until the upload's event has passed. With `is_direct` the link takes it from its pinned
  // pages.
  std::shared_ptr<Upload> start(const HostCopy& from, bool is_direct, char* to);

  // The bytes that the uploader pins, or will.
  int64_t ring_bytes() const { return ring_bytes_; }
  int64_t pinned_bytes() const { return is_pinned_ ? ring_bytes_ : 0; }

 private:
  struct Slots {
    std::array<Event, 2> read;  // by the link
    int next = 0;
  };

  void send_piece(Upload& upload, const HostCopy& from, int64_t first, char* to, int thread);

  Link& link_;
  std::vector<Slots> slots_;  // by thread
  int64_t piece_;
  int64_t ring_bytes_;
  Pages ring_;
  bool started_ = false;
  bool is_pinned_ = false;
  std::unique_ptr<Workers> workers_;
};

}  // namespace respool::stream

#pragma once

#include <functional>

#include "stream/link.h"
#include "stream/workers.h"

namespace respool::testing {

// A device on the host whose computation is as asynchronous as a GPU's: a queue is a thread, and so are the uploads.
class SlowLink final : public stream::Link {
 public:
  // The arena cannot grow beyond `cap`. An upload's destination holds 0xff for the delay.
  SlowLink(int64_t cap, std::chrono::microseconds upload_delay);

  void compute(std::function<void()> work);
  void finish() { wait(mark(nullptr)); }
  int64_t size() const { return size_; }

  char* arena() const override { return inner_->arena(); }
  int64_t granule() const override { return 4096; }
  int64_t resize(int64_t bytes) override { return size_ = inner_->resize(std::min(bytes, cap_)); }
  bool pin(char* address, int64_t bytes) override { return inner_->pin(address, bytes); }
  void unpin(char* address, int64_t bytes) override { inner_->unpin(address, bytes); }

  stream::Event upload(char* to, const char* from, int64_t bytes) override;
  stream::Event decode(char* to, const stream::Compressed& from) override;
  stream::Event move(char* to, const char* from, int64_t bytes) override { return upload(to, from, bytes); }
  void download(char* to, const char* from, int64_t bytes, stream::Stream queue) override;
  stream::Event mark(stream::Stream queue) override;
  void delay_uploads(const stream::Event& until) override;
  void delay_queue(stream::Stream queue, const stream::Event& until) override;
  void wait(const stream::Event& mark) override;

 private:
  int64_t cap_;
  int64_t size_ = 0;
  std::chrono::microseconds upload_delay_;
  std::unique_ptr<stream::Link> inner_;  // for its arena
  stream::Workers uploads_{1};
  stream::Workers queue_{1};
};

}  // namespace respool::testing

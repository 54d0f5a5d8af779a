#include "core/support/slow_link.h"

#include <atomic>
#include <cstring>

#include "stream/compressed.h"

namespace respool::testing {
namespace {

stream::Event mark_on(stream::Workers& thread) {
  auto passed = std::make_shared<std::atomic<bool>>(false);
  thread.post([passed](int) {
    *passed = true;
    passed->notify_all();
  });
  return passed;
}

}  // namespace

SlowLink::SlowLink(int64_t cap, std::chrono::microseconds upload_delay)
    : cap_(cap / 4096 * 4096), upload_delay_(upload_delay), inner_(stream::make_cpu_link(cap)) {}

void SlowLink::compute(std::function<void()> work) {
  queue_.post([work = std::move(work)](int) { work(); });
}

stream::Event SlowLink::upload(char* to, const char* from, int64_t bytes) {
  uploads_.post([=, this](int) {
    std::memset(to, 0xff, bytes);
    std::this_thread::sleep_for(upload_delay_);
    std::memcpy(to, from, bytes);
  });
  return mark_on(uploads_);
}

stream::Event SlowLink::decode(char* to, const stream::Compressed& from) {
  uploads_.post([to, &from, this](int) {
    std::memset(to, 0xff, from.raw_bytes());
    std::this_thread::sleep_for(upload_delay_);
    from.read(0, from.raw_bytes(), to);
  });
  return mark_on(uploads_);
}

void SlowLink::download(char* to, const char* from, int64_t bytes, stream::Stream) {
  finish();
  std::memcpy(to, from, bytes);
}

stream::Event SlowLink::mark(stream::Stream) { return mark_on(queue_); }

void SlowLink::delay_uploads(const stream::Event& until) {
  uploads_.post([=, this](int) { wait(until); });
}

void SlowLink::delay_queue(stream::Stream, const stream::Event& until) {
  compute([=, this] { wait(until); });
}

void SlowLink::wait(const stream::Event& mark) {
  if (mark) static_cast<std::atomic<bool>*>(mark.get())->wait(false);
}

}  // namespace respool::testing

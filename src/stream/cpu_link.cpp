#include <atomic>
#include <cstring>
#include <thread>

#include "stream/compressed.h"
#include "stream/link.h"
#include "stream/pages.h"
#include "stream/workers.h"

namespace respool::stream {
namespace {

// An op on the CPU is over when it returns, so only uploads have events.
class CpuLink final : public Link {
 public:
  CpuLink(int64_t most_bytes, LinkFaults faults) : arena_(most_bytes), faults_(faults) { arena_.limit_access(0); }

  char* arena() const override { return arena_.data(); }
  int64_t granule() const override { return 1; }

  int64_t resize(int64_t bytes) override {
    bytes = std::min(bytes, arena_.size());
    const int64_t end = round_up(bytes, Pages::page_size());
    arena_.discard(end);
    arena_.limit_access(end);
    return bytes;
  }

  bool pin(char*, int64_t bytes) override {
    if ((pinned_ += bytes) <= faults_.pin_limit) return true;
    pinned_ -= bytes;
    return false;
  }

  void unpin(char*, int64_t bytes) override { pinned_ -= bytes; }

  Event upload(char* to, const char* from, int64_t bytes) override {
    return post(to, bytes, [=] { std::memcpy(to, from, bytes); });
  }

  Event decode(char* to, const Compressed& from) override {
    return post(to, from.raw_bytes(), [to, &from] { from.read(0, from.raw_bytes(), to); });
  }

  Event move(char* to, const char* from, int64_t bytes) override { return upload(to, from, bytes); }
  void download(char* to, const char* from, int64_t bytes, Stream) override { std::memcpy(to, from, bytes); }

  Event mark(Stream) override { return nullptr; }
  void delay_uploads(const Event&) override {}
  void delay_queue(Stream, const Event& until) override { wait(until); }

  void wait(const Event& mark) override {
    if (mark) static_cast<std::atomic<bool>*>(mark.get())->wait(false);
  }

 private:
  Event post(char* to, int64_t bytes, std::function<void()> fill) {
    auto done = std::make_shared<std::atomic<bool>>(false);
    copier_.post([=, fill = std::move(fill), delay = faults_.delay](int) {
      if (delay.count() > 0) {
        std::memset(to, 0xff, bytes);
        std::this_thread::sleep_for(delay);
      }
      fill();
      *done = true;
      done->notify_all();
    });
    return done;
  }

  Pages arena_;
  LinkFaults faults_;
  std::atomic<int64_t> pinned_ = 0;
  Workers copier_{1};
};

}  // namespace

std::unique_ptr<Link> make_cpu_link(int64_t most_bytes, LinkFaults faults) {
  return std::make_unique<CpuLink>(most_bytes, faults);
}

}  // namespace respool::stream

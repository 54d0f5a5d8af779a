#include "stream/uploader.h"

#include <algorithm>
#include <thread>
#include <utility>

namespace respool::stream {
namespace {

constexpr int64_t kLargestPiece = 2 << 20;
constexpr int64_t kSmallestPiece = 64 << 10;

// A thread copies at about a fifth of the rate of PCIe 5.
int staging_threads() { return std::clamp(static_cast<int>(std::thread::hardware_concurrency()) / 2, 2, 8); }

int64_t piece_within(int64_t pin_limit) {
  const int64_t piece = pin_limit / (2 * staging_threads()) / kSmallestPiece * kSmallestPiece;
  return std::clamp(piece, kSmallestPiece, kLargestPiece);
}

}  // namespace

Event Upload::issued() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return waiting_ + running_ == 0; });
  if (error_) std::rethrow_exception(error_);
  return last_;
}

bool Upload::is_issued() {
  const std::lock_guard lock(mutex_);
  return waiting_ + running_ == 0;
}

Event Upload::cancel() {
  std::unique_lock lock(mutex_);
  cancelled_ = true;
  changed_.wait(lock, [this] { return running_ == 0; });
  return last_;
}

Uploader::Uploader(Link& link, int64_t pin_limit)
    : link_(link),
      slots_(staging_threads()),
      piece_(piece_within(pin_limit)),
      ring_bytes_(2 * staging_threads() * piece_),
      ring_(ring_bytes_),
      workers_(std::make_unique<Workers>(staging_threads())) {
  if (ring_bytes_ > pin_limit) ring_bytes_ = 0;
}

Uploader::~Uploader() {
  workers_.reset();
  try {
    for (const Slots& slots : slots_) {
      for (const Event& read : slots.read) link_.wait(read);
    }
    if (is_pinned_) link_.unpin(ring_.data(), ring_bytes_);
  } catch (const std::exception&) {  // the device has failed, or the process is ending
  }
}

std::shared_ptr<Upload> Uploader::start(const HostCopy& from, bool is_direct, char* to) {
  auto upload = std::make_shared<Upload>();
  if (is_direct) {
    upload->last_ =
        from.compressed() ? link_.decode(to, *from.compressed()) : link_.upload(to, from.address(), from.bytes());
    return upload;
  }
  if (!std::exchange(started_, true)) is_pinned_ = ring_bytes_ > 0 && link_.pin(ring_.data(), ring_bytes_);
  upload->waiting_ = static_cast<int>(round_up(from.bytes(), piece_) / piece_);
  for (int64_t first = 0; first < from.bytes(); first += piece_) {
    workers_->post([=, this, source = &from](int thread) {
      std::unique_lock lock(upload->mutex_);
      --upload->waiting_;
      if (!upload->cancelled_ && !upload->error_) {
        ++upload->running_;
        lock.unlock();
        send_piece(*upload, *source, first, to, thread);
        lock.lock();
        --upload->running_;
      }
      upload->changed_.notify_all();
    });
  }
  return upload;
}

void Uploader::send_piece(Upload& upload, const HostCopy& from, int64_t first, char* to, int thread) {
  Slots& slots = slots_[thread];
  slots.next ^= 1;
  char* slot = ring_.data() + (2 * thread + slots.next) * piece_;
  const int64_t count = std::min(piece_, from.bytes() - first);
  try {
    link_.wait(slots.read[slots.next]);
    from.read(first, count, slot);
    const std::lock_guard lock(upload.mutex_);  // so that `last_` is the last in the link's order too
    upload.last_ = slots.read[slots.next] = link_.upload(to + first, slot, count);
  } catch (...) {
    const std::lock_guard lock(upload.mutex_);
    upload.error_ = std::current_exception();
  }
}

}  // namespace respool::stream

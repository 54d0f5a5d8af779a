#include <algorithm>
#include <thread>
#include <utility>

#include "stream/pager.h"
#include "weights/error.h"

namespace respool::stream {
namespace {

// Of the weights that are being compressed, whose bytes the host has twice for that moment.
constexpr int64_t kMaxCompressing = int64_t{512} << 20;
constexpr int64_t kFileAhead = int64_t{512} << 20;

}  // namespace

int Pager::compressing_threads() { return std::clamp(static_cast<int>(std::thread::hardware_concurrency()) / 2, 1, 8); }

// A weight that is to be compressed is pinned only afterwards. Until then it passes through the uploader's ring.
void Pager::prepare_host_copy(WeightId id) {
  Weight& weight = weights_[id];
  if (weight.compression) return;
  if (!weight.host->may_compress() || staging_ == 0 || pinning_failed_ || weight.uploads_before_compressing-- > 0)
    return pin(weight);
  int64_t under_way = 0;
  for (const WeightId other : compressing_) under_way += weights_[other].host->bytes();
  const bool may_fit = weight.pinned || (under_way + weight.host->bytes()) / 4 * 3 <= room_to_pin();
  if (may_fit && (under_way == 0 || under_way + weight.host->bytes() <= kMaxCompressing)) start_compressing(id);
}

void Pager::pin(Weight& weight) {
  HostCopy& host = *weight.host;
  const std::span<char> pages = host.pages();
  if (weight.pinned || pinning_failed_ || std::ssize(pages) > room_to_pin()) return;
  try {
    host.cache();
    weight.pinned = link_->pin(pages.data(), std::ssize(pages));
  } catch (const weights::Error&) {  // its upload fails in the same way, and is reported if the weight is used
  }
  pinning_failed_ = !weight.pinned;
  if (!weight.pinned) return host.uncache();
  usage_.pinned += std::ssize(pages);
  // The system's cache is better spent on the weights that stay in the file.
  if (const auto& stored = host.stored(); stored && usage_.weights - usage_.resident > host_.pin_limit)
    stored->file->forget(stored->offset, stored->bytes);
}

// The weight must have no upload that is being issued.
void Pager::unpin(Weight& weight) {
  if (!weight.pinned) return;
  stop_compressing(weight);
  link_->wait(weight.upload ? weight.upload->issued() : weight.sent);
  const std::span<char> pages = weight.host->pages();
  link_->unpin(pages.data(), std::ssize(pages));
  usage_.pinned -= std::ssize(pages);
  weight.pinned = false;
  weight.host->uncache();
}

void Pager::start_compressing(WeightId id) {
  if (std::exchange(has_lent_, false)) finish_work();  // a kernel may be writing to pinned memory
  const auto job = weights_[id].compression = std::make_shared<Compression>();
  compressing_.push_back(id);
  compressors_.post([job, host = weights_[id].host.get(), link = link_.get()](int) {
    try {
      const auto read = [&](int64_t first, int64_t count, char* to) { host->read(first, count, to); };
      if (link->prepare_decoder()) job->result = Compressed::of(host->bytes(), read, job->stop);
    } catch (const std::exception&) {  // the file has changed, which its upload reports, or memory is short
    }
    job->is_done = true;
    job->is_done.notify_all();
  });
}

// Afterwards no thread of the compressors reads the host copy.
void Pager::stop_compressing(Weight& weight) {
  const std::shared_ptr<Compression> job = std::move(weight.compression);
  if (!job) return;
  job->stop = true;
  job->is_done.wait(false);
  std::erase(compressing_, &weight - weights_.data());
}

void Pager::take_compressed() {
  for (size_t i = compressing_.size(); i-- > 0;) {
    Weight& weight = weights_[compressing_[i]];
    if (!weight.compression->is_done || !weight.holders.empty() || (weight.upload && !weight.upload->is_issued()))
      continue;
    std::unique_ptr<Compressed> compressed = std::move(weight.compression->result);
    stop_compressing(weight);
    if (weight.home) continue;
    if (!compressed || (!weight.pinned && std::ssize(compressed->memory()) > room_to_pin())) {
      weight.uploads_before_compressing = kUnlimited;
      continue;
    }
    unpin(weight);
    weight.host->replace(std::move(compressed));
    pin(weight);
  }
}

// For a change to the host copy, which makes it plain. A weight that keeps changing is compressed ever more rarely.
void Pager::before_edit(Weight& weight) {
  constexpr int kMaxDoublings = 16;
  stop_compressing(weight);
  if (weight.host->compressed()) unpin(weight);
  weight.uploads_before_compressing = int64_t{1} << std::min(++weight.edits, kMaxDoublings);
}

// From now on the device's copy counts as an edit, and so is written back before it is evicted.
void Pager::give_up_host_copy(Weight& weight) {
  if (!weight.home || weight.edited || weight.host->is_in_file() || !weight.host->owns_memory()) return;
  link_->wait(weight.upload->issued());
  stop_compressing(weight);
  unpin(weight);
  weight.host->replace(nullptr);
  weight.edited = true;
}

// The ring looks only a few weights ahead, and a disk needs a longer queue.
void Pager::read_ahead() {
  constexpr int64_t kUsesBetweenLooks = 8;
  if (usage_.weights <= host_.pin_limit || forecast_.end() % kUsesBetweenLooks != 0) return;
  const int64_t horizon = forecast_.end() + forecast_.period();
  int64_t ahead = 0;
  for (int64_t position = forecast_.end(); position < horizon && ahead < kFileAhead; ++position) {
    const Weight& weight = weights_[forecast_.at(position)];
    if (!weight.host || weight.place) continue;
    ahead += weight.host->bytes();
    if (position < advised_until_ || weight.host->is_in_memory()) continue;
    advised_until_ = position + 1;
    file_advice_.post([stored = weight.host->stored()](int) { stored->file->expect(stored->offset, stored->bytes); });
  }
}

}  // namespace respool::stream

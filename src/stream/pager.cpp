#include "stream/pager.h"

#include <algorithm>
#include <utility>

#include "base/add_once.h"

namespace respool::stream {
namespace {

// As torch's allocator aligns.
constexpr int64_t kWeightAlignment = 512;

}  // namespace

Pager::Pager(std::unique_ptr<Link> link, HostTerms host, Spill spill)
    : link_(std::move(link)),
      host_(host),
      spill_(std::move(spill)),
      uploader_(std::make_unique<Uploader>(*link_, host.pin_limit)) {}

WeightId Pager::add(std::shared_ptr<HostCopy> host) {
  const std::lock_guard lock(mutex_);
  if (unused_ids_.empty()) {
    unused_ids_.push_back(static_cast<WeightId>(weights_.size()));
    weights_.emplace_back();
  }
  const WeightId id = unused_ids_.back();
  unused_ids_.pop_back();
  weights_[id].footprint = round_up(host->skew() + host->bytes(), kWeightAlignment);
  usage_.weights += host->bytes();
  weights_[id].host = std::move(host);
  forecast_.note(id);
  smallest_arena_ = considered_.first = -1;
  return id;
}

void Pager::remove(WeightId id) {
  const std::lock_guard lock(mutex_);
  Weight& weight = weights_[id];
  stop_compressing(weight);
  drop(weight);
  link_->wait(weight.sent);
  unpin(weight);
  usage_.weights -= weight.host->bytes();
  if (weight.home) usage_.resident -= weight.host->bytes();
  weight = {};
  unused_ids_.push_back(id);
  smallest_arena_ = considered_.first = -1;
}

char* Pager::acquire(WeightId id, Stream queue, double reuse) {
  const std::lock_guard lock(mutex_);
  drop_lost_holds();
  take_compressed();
  Weight& weight = weights_[id];
  add_once(queues_, queue);
  if (weight.holders.empty() && phase_ != Phase::Idle) note_use(id);
  if (weight.holders.empty() && reuse > 0) weight.reuse = reuse;
  if (!weight.place && !fetch(id, true)) spill(weight, queue);
  hold(weight);
  try {
    prefetch();
    if (weight.ready_for != queue) link_->delay_queue(queue, weight.upload->issued());
  } catch (...) {
    let_go(weight);
    if (weight.holders.empty() && !weight.ready_for) drop(weight);
    throw;
  }
  weight.ready_for = queue;
  if (host_.is_devices) give_up_host_copy(weight);
  return current_address(weight);
}

void Pager::release(WeightId id, Stream queue, bool written) {
  const std::lock_guard lock(mutex_);
  Weight& weight = weights_[id];
  let_go(weight);
  weight.edited |= written;
  if (weight.edited && (!weight.home || weight.host->is_shared())) download(weight, queue);
  if (weight.holders.empty()) weight.when_shared = std::vector<char>();
  if (weight.home) return;
  if (weight.done_on != queue) link_->delay_uploads(weight.done);
  weight.done = link_->mark(queue);
  weight.done_on = queue;
  if (weight.spilled) link_->wait(weight.done);  // its memory goes back to the stream that allocated it
  if (!weight.holders.empty()) return;
  if (weight.spilled) drop(weight);
  prefetch();
}

void Pager::hold(Weight& weight) {
  ++holds_;
  weight.holders.push_back(current_thread());
  if (weight.holders.size() > 1 || weight.home) return;
  held_bytes_ += weight.footprint;
  if (phase_ == Phase::Idle || held_bytes_ <= std::max(together_, weight.footprint)) return;
  together_ = held_bytes_;
  smallest_arena_ = considered_.first = -1;
}

void Pager::let_go(Weight& weight, ThreadId holder) {
  --holds_;
  weight.holders.erase(std::find(weight.holders.begin(), weight.holders.end() - 1, holder));
  if (weight.holders.empty() && !weight.home) held_bytes_ -= weight.footprint;
}

// In a forked child, drops the holds of the threads that were left behind. Their ops may have been writing.
void Pager::drop_lost_holds() {
  if (std::exchange(forks_, fork_count()) == fork_count()) return;
  for (Weight& weight : weights_) {
    for (const ThreadId holder : std::vector(weight.holders)) {
      if (!is_left_behind(holder)) continue;
      let_go(weight, holder);
      download(weight, queues_[0]);
      if (!weight.holders.empty()) continue;
      weight.when_shared = std::vector<char>();
      drop(weight);
    }
  }
}

void Pager::note_use(WeightId id) {
  if (!forecast_.note(id)) prepare_anew();
  weights_[id].last_use = forecast_.end() - 1;
}

void Pager::prepare_anew() {
  prepared_until_ = 0;
  for (Weight& weight : weights_) weight.next_use = -1;
}

// False if the ring has no room. Only a weight that is needed `now` evicts others that have been prepared.
bool Pager::fetch(WeightId id, bool now) {
  Weight& weight = weights_[id];
  if (weight.home) {
    start_upload(weight, weight.home);
    return true;
  }
  const auto stays = [&](WeightId other) {
    return !weights_[other].holders.empty() || (!now && weights_[other].next_use >= forecast_.end());
  };
  const std::optional<int64_t> offset = ring_.find(weight.footprint, stays, now);
  if (!offset) return false;
  for (const WeightId other : ring_.occupants(*offset, weight.footprint)) {
    // Otherwise it would be missing in its turn, and evict the next, and so on for ever.
    if (weights_[other].next_use >= forecast_.end()) prepare_anew();
    drop(weights_[other]);
  }
  if (phase_ == Phase::Calling) prepare_host_copy(id);
  start_upload(weight, ring_start_ + *offset);
  ring_.put(id, *offset, weight.footprint);
  return true;
}

void Pager::spill(Weight& weight, Stream queue) {
  std::shared_ptr<char> memory = spill_(weight.footprint);
  link_->delay_uploads(link_->mark(queue));  // the stream may still be using it for something else
  start_upload(weight, memory.get());
  weight.spilled = std::move(memory);
  usage_.spilled += weight.host->bytes();
}

void Pager::start_upload(Weight& weight, char* place) {
  if (std::exchange(has_lent_, false)) finish_work();  // a kernel may be writing to pinned memory
  const Compressed* compressed = weight.host->compressed();
  const bool is_direct = weight.pinned && (!compressed || (staging_ > 0 && link_->prepare_decoder()));
  weight.upload = uploader_->start(*weight.host, is_direct, place + weight.host->skew());
  weight.place = place;
  weight.ready_for.reset();
  usage_.uploaded += is_direct && compressed ? compressed->bytes() : weight.host->bytes();
}

void Pager::prefetch() {
  if (phase_ == Phase::Idle) return;
  read_ahead();
  const int64_t horizon = forecast_.end() + forecast_.period();
  for (prepared_until_ = std::max(prepared_until_, forecast_.end()); prepared_until_ < horizon; ++prepared_until_) {
    const WeightId id = forecast_.at(prepared_until_);
    if (!weights_[id].host) continue;
    if (!weights_[id].place && !fetch(id, false)) return;
    weights_[id].next_use = prepared_until_;
  }
}

// Evicts the weight from the device. Later uploads wait for its users.
void Pager::drop(Weight& weight) {
  if (!weight.place) return;
  weight.sent = std::exchange(weight.upload, nullptr)->cancel();
  link_->delay_uploads(std::exchange(weight.done, nullptr));
  if (weight.spilled) {
    link_->wait(weight.sent);
    weight.spilled.reset();
  } else if (!weight.home) {
    ring_.remove(weight.place - ring_start_);
  }
  weight.place = nullptr;
  weight.edited = false;
}

void Pager::finish_work() {
  for (Stream queue : queues_) link_->wait(link_->mark(queue));
}

char* Pager::home_of(WeightId id) const {
  const std::lock_guard lock(mutex_);
  return weights_[id].home ? weights_[id].home + weights_[id].host->skew() : nullptr;
}

void Pager::set_phase(Phase phase) {
  const std::lock_guard lock(mutex_);
  if (phase != Phase::Idle) end_loans(0);
  phase_ = phase;
  if (phase != Phase::Idle) return;
  // Between calls the owner of a shared host copy may unmap it, or truncate its file.
  for (const Weight& weight : weights_) {
    if (weight.host && weight.host->is_shared()) link_->wait(weight.upload ? weight.upload->issued() : weight.sent);
  }
}

int64_t Pager::position() const {
  const std::lock_guard lock(mutex_);
  return forecast_.end();
}

Pager::Usage Pager::usage() const {
  const std::lock_guard lock(mutex_);
  Usage usage = usage_;
  usage.ring = ring_.bytes() + staging_;
  usage.pinned += uploader_->pinned_bytes();
  return usage;
}

}  // namespace respool::stream

#include "stream/budget.h"

#include <algorithm>
#include <utility>

namespace respool::stream {
namespace {

// Growth beyond this is put down to other processes.
constexpr int64_t kMaxForLibraries = int64_t{512} << 20;
// Besides its scratch, a graph has a stream with a workspace for cuBLAS.
constexpr int64_t kGraphWorkspace = int64_t{40} << 20;

}  // namespace

Budget::Budget(int64_t bytes, std::unique_ptr<Meter> meter, std::unique_ptr<Link> link, HostTerms host,
               Pager::Spill spill)
    : bytes_(bytes), meter_(std::move(meter)), pager_(std::move(link), host, std::move(spill)) {}

void Budget::set_fixed(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  fixed_ = bytes;
  meter_->trim();
  const Meter::Reading reading = meter_->read();
  if (!last_caller_) first_slack_ = slack_ = reading.held - reading.live;
  untidy_ = true;
}

int64_t Budget::graphs() const {
  const std::shared_ptr<int64_t> claim = graphs_.lock();
  return claim ? *claim : 0;
}

// A result that the caller keeps can hold a far larger block of the allocator's.
int64_t Budget::unforeseen() const {
  const int64_t stuck = std::clamp<int64_t>(slack_ - first_slack_ - graphs(), 0, bytes_ / 8);
  return libraries_ + stuck + meter_->margin(pager_.usage().weights);
}

// For activations, as the arena is now.
int64_t Budget::allowance() const {
  return std::max(call_->reserve, bytes_ - fixed_ - graphs() - unforeseen() - pager_.usage().arena);
}

int64_t Budget::taken(const Meter::Reading& reading) const { return reading.held - call_->baseline; }

int64_t Budget::outside() const {
  const int64_t in_use = meter_->in_use();
  return in_use == 0 ? 0 : in_use - meter_->read().held - pager_.usage().arena;
}

Minimum Budget::minimum(int64_t activations) const {
  return {fixed_ + pager_.smallest_arena(), activations, libraries_ + meter_->margin(pager_.usage().weights)};
}

Minimum Budget::minimum_for(std::span<const Candidate> paged, int64_t fixed) const {
  int64_t bytes = 0;
  for (const Candidate& candidate : paged) bytes += candidate.bytes;
  return {fixed + smallest_ring(paged), 0, meter_->margin(bytes)};
}

std::optional<Minimum> Budget::minimum_for(const Caller& caller, const CallSize& size) const {
  const std::lock_guard lock(mutex_);
  const Needs::Estimate estimate = caller.needs.estimate(size);
  return estimate.is_measured ? std::optional(minimum(*estimate.bytes)) : std::nullopt;
}

int64_t Budget::recent_need(int64_t since) const {
  const auto first = std::find_if(needs_.begin(), needs_.end(), [&](const auto& need) { return need.first >= since; });
  return first == needs_.end() ? 0 : first->second;
}

// Recent is all that has run since this module's last call: in a loop, one round of it.
void Budget::begin(Caller& caller, CallSize size) {
  const std::lock_guard lock(mutex_);
  const Needs::Estimate in_python = caller.needs.estimate(size);
  const bool expects_replay = in_python.is_measured && caller.replays >= caller.patience;
  Needs::Estimate estimate = expects_replay ? caller.replay_needs.estimate(size) : in_python;
  if (expects_replay && !estimate.is_measured) estimate = {in_python.bytes};
  const int64_t now = pager_.position();
  const int64_t since = caller.began < 0 ? now : caller.began;
  caller.began = now;
  const int64_t need = estimate.bytes.value_or(bytes_);
  Call& call = call_.emplace(
      Call{&caller, std::move(size), since, 0, in_python.bytes.value_or(bytes_), std::max(need, recent_need(since))});
  call.expects_replay = expects_replay;
  call.uploaded = pager_.usage().uploaded;
  try {
    const bool is_another = std::exchange(last_caller_, &caller) != &caller;
    Meter::Reading reading = meter_->read();
    call.baseline = reading.live + slack_ - call.size.bytes;
    call.measures = std::exchange(untidy_, false) || !estimate.is_close || taken(reading) > call.reserve;
    if (call.measures) {
      meter_->trim();
      reading = meter_->read();
      slack_ = reading.held - reading.live;
      call.baseline = reading.held - call.size.bytes;
      call.outside = outside();
    }
    arrange(is_another);
    pager_.set_phase(need < bytes_ ? Pager::Phase::Calling : Pager::Phase::Probing);
    meter_->begin();
  } catch (...) {
    call_.reset();
    throw;
  }
}

void Budget::arrange(bool giving_way) {
  pager_.arrange(bytes_ - fixed_ - graphs() - unforeseen() - call_->reserve, call_->since, giving_way);
}

int64_t Budget::sample() {
  const int64_t now = taken(meter_->read());
  if (call_->measures) call_->peak = std::max(call_->peak, now);
  usage_.peak = std::max(usage_.peak, fixed_ + pager_.usage().arena + graphs() + libraries_ + now);
  return now;
}

void Budget::before_python() {
  const std::lock_guard lock(mutex_);
  if (!call_ || std::exchange(call_->ran_python, true)) return;
  call_->caller->replays = 0;
  if (!std::exchange(call_->expects_replay, false)) return;
  call_->caller->patience *= 4;
  call_->measures = false;
  if (call_->need <= allowance()) return;
  meter_->trim();
  call_->reserve = call_->need;
  arrange();
}

void Budget::watch() {
  const std::lock_guard lock(mutex_);
  if (!call_) return;
  const int64_t now = sample();
  if (now <= call_->reserve || now <= allowance()) return;
  call_->reserve = now + now / 8;  // it may well go on growing
  untidy_ = true;
  arrange();
}

std::optional<Minimum> Budget::end(bool completed) {
  const std::lock_guard lock(mutex_);
  pager_.set_phase(Pager::Phase::Idle);
  try {
    sample();
    if (call_->outside && completed) {
      libraries_ = std::clamp<int64_t>(libraries_ + outside() - *call_->outside, 0, kMaxForLibraries);
    }
  } catch (const std::exception&) {  // the device has failed, which the next op reports
  }
  meter_->end();
  const Call call = *std::exchange(call_, std::nullopt);
  ++call.caller->calls;
  call.caller->uploaded = pager_.usage().uploaded - call.uploaded;
  untidy_ |= !completed;
  if (!completed) return std::nullopt;

  call.caller->replays += !call.ran_python;
  Needs& needs = call.expects_replay ? call.caller->replay_needs : call.caller->needs;
  if (call.measures) needs.note(call.size, call.peak);
  const int64_t need = needs.estimate(call.size).bytes.value_or(call.expects_replay ? call.need : 0);
  while (!needs_.empty() && needs_.back().second <= need) needs_.pop_back();
  needs_.emplace_back(call.caller->began, need);
  usage_.activations = recent_need(call.since);
  return call.measures && call.ran_python ? std::optional(minimum(need)) : std::nullopt;
}

void Budget::distrust() {
  const std::lock_guard lock(mutex_);
  if (call_) call_->caller->needs = call_->caller->replay_needs = {};
}

bool Budget::make_room(int64_t instead, int64_t beside) {
  const std::lock_guard lock(mutex_);
  if (!call_) return true;
  Call& call = *call_;
  sample();
  const int64_t live = meter_->read().live + slack_ - call.baseline;
  const int64_t need = call.need < bytes_ ? std::max(call.need, call.peak) : call.peak;
  const int64_t wanted = std::max(need, live + instead) + beside;
  if (fixed_ + graphs() + pager_.smallest_arena() + wanted > bytes_) return false;
  call.peak = 0;  // what this work allocates tells nothing about the call
  call.measures = false;
  untidy_ = true;
  if (!call.outside) call.outside = outside();
  if (taken(meter_->read()) + instead + beside > allowance()) meter_->trim();
  if (wanted > allowance()) {
    call.reserve = wanted;
    arrange();
  }
  return true;
}

void Budget::expect(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  if (!call_) return;
  const int64_t wanted = meter_->read().live + slack_ - call_->baseline + bytes;
  if (call_->measures) call_->peak = std::max(call_->peak, wanted);
  if (wanted <= call_->reserve || wanted <= allowance()) return;
  call_->reserve = wanted;
  untidy_ = true;  // so that the next call measures
  arrange();
}

std::shared_ptr<void> Budget::claim_for_graphs() {
  const std::lock_guard lock(mutex_);
  if (!call_ || call_->need >= bytes_) return nullptr;
  const int64_t wanted = std::max(graphs(), call_->need + kGraphWorkspace);
  const int64_t least = fixed_ + unforeseen() + pager_.smallest_arena() + std::max(call_->reserve, call_->need);
  if (least + wanted > bytes_) return nullptr;
  std::shared_ptr<int64_t> claim = graphs_.lock();
  if (!claim) graphs_ = claim = std::make_shared<int64_t>();
  *claim = wanted;
  arrange();
  call_->baseline += wanted;  // the pool will be among what the allocator holds
  return claim;
}

Budget::Usage Budget::usage() const {
  const std::lock_guard lock(mutex_);
  Usage usage = usage_;
  usage.pager = pager_.usage();
  usage.fixed = fixed_;
  usage.libraries = libraries_ + graphs();
  return usage;
}

}  // namespace respool::stream

#include <algorithm>
#include <utility>

#include "stream/pager.h"

namespace respool::stream {
namespace {

// From this many uses of each element on, an op's time goes by its arithmetic and not by reading the weight.
constexpr double kComputeBound = 200;
// A new layout must save this share of the uploads.
constexpr int64_t kGainThatPays = 64;

}  // namespace

Pager::Demand Pager::demand_since(int64_t since) const {
  Demand demand;
  std::vector<int64_t> uses(weights_.size());
  for (int64_t position = std::max(since, forecast_.begin()); position < forecast_.end(); ++position) {
    const WeightId id = forecast_.at(position);
    if (position > std::max(since, forecast_.begin()) && forecast_.at(position - 1) == id) continue;  // one upload
    if (weights_[id].host && weights_[id].last_use >= since && uses[id]++ == 0) demand.order.push_back(id);
  }
  const auto used = std::ssize(demand.order);
  for (WeightId id = 0; id < std::ssize(weights_); ++id) {
    if (weights_[id].host && uses[id] == 0) demand.order.push_back(id);
  }
  std::stable_sort(demand.order.begin() + used, demand.order.end(), [&](WeightId a, WeightId b) {
    const auto worth = [&](WeightId id) { return std::pair(weights_[id].home != nullptr, weights_[id].last_use); };
    return worth(a) > worth(b);
  });
  for (const WeightId id : demand.order) {
    const Weight& weight = weights_[id];
    const double work = static_cast<double>(weight.footprint) * std::max(1.0, weight.reuse / kComputeBound);
    demand.candidates.push_back({weight.footprint, uses[id], work});
  }
  return demand;
}

int64_t Pager::smallest_arena() const {
  const std::lock_guard lock(mutex_);
  if (smallest_arena_ < 0) smallest_arena_ = smallest_ring(demand_since(forecast_.end()).candidates, together_);
  return smallest_arena_;
}

void Pager::arrange(int64_t capacity, int64_t since, bool giving_way) {
  const std::lock_guard lock(mutex_);
  drop_lost_holds();
  const int64_t granule = link_->granule();
  capacity = std::max<int64_t>(capacity, 0) / granule * granule;
  const std::pair question(capacity, forecast_.end() - since);
  if (holds_ > 0 || (question == considered_ && !giving_way)) return;
  const bool all_resident = usage_.resident == usage_.weights;
  if (all_resident && usage_.arena <= capacity) return;

  const Demand demand = demand_since(since);
  Placement placement = place(demand.candidates, capacity, together_);
  int64_t traffic = 0;
  bool can_stream = true;
  for (size_t i = 0; i < demand.order.size(); ++i) {
    if (weights_[demand.order[i]].home) continue;
    traffic += demand.candidates[i].bytes * demand.candidates[i].uses;
    can_stream &= std::max(demand.candidates[i].bytes, together_) <= ring_.bytes();
  }
  const bool fits = usage_.arena <= std::max(capacity, round_up(placement.bytes, granule));
  considered_ = question;
  if (fits && can_stream && placement.traffic >= traffic - traffic / kGainThatPays) return;

  if (placement.bytes > usage_.arena) {
    usage_.arena = link_->resize(round_up(placement.bytes, granule));
    if (usage_.arena < placement.bytes)
      placement = place(demand.candidates, usage_.arena, together_);  // the device is full
  }
  lay_out(demand, placement, giving_way);
}

void Pager::lay_out(const Demand& demand, const Placement& placement, bool giving_way) {
  finish_work();
  for (size_t i = 0; i < demand.order.size(); ++i) {
    Weight& weight = weights_[demand.order[i]];
    const bool stays = weight.home && placement.resident[i];
    if (!stays) write_back(weight);
    if (!stays || !weight.ready_for) drop(weight);
    link_->wait(weight.sent);
    if (stays || !weight.home) continue;
    weight.home = nullptr;
    weight.gave_way |= giving_way;
    usage_.resident -= weight.host->bytes();
  }
  ring_.reset(0);

  char* end = compact();
  for (size_t i = 0; i < demand.order.size(); ++i) {
    Weight& weight = weights_[demand.order[i]];
    if (!placement.resident[i] || weight.home) continue;
    weight.home = std::exchange(end, end + weight.footprint);
    usage_.resident += weight.host->bytes();
    if (!weight.gave_way) unpin(weight);
  }
  usage_.arena = link_->resize(std::min(usage_.arena, round_up(placement.bytes, link_->granule())));
  place_ring(end);
  prepare_anew();
  pinning_failed_ = false;
}

// The staging takes a part of the room for weights that arrive ahead of their use.
void Pager::place_ring(char* start) {
  constexpr int64_t kSmallestStaging = 256 << 10;
  int64_t largest = together_;
  bool decodes = false;
  for (const Weight& weight : weights_) {
    if (!weight.host || weight.home) continue;
    largest = std::max(largest, weight.footprint);
    decodes |= weight.host->may_compress() || weight.host->compressed();
  }
  const int64_t room = usage_.arena - (start - link_->arena());
  staging_ = std::min(kStaging, room - largest) / kSmallestStaging * kSmallestStaging;
  if (staging_ < 0 || !decodes) staging_ = 0;
  ring_start_ = start + staging_;
  ring_.reset(room - staging_);
  link_->set_staging({start, ring_start_});
}

// Closes the gaps between the residents, and returns their end.
char* Pager::compact() {
  std::vector<Weight*> residents;
  for (Weight& weight : weights_) {
    if (weight.home) residents.push_back(&weight);
  }
  std::sort(residents.begin(), residents.end(), [](const Weight* a, const Weight* b) { return a->home < b->home; });
  char* end = link_->arena();
  Event moved;
  for (Weight* weight : residents) {
    const int64_t gap = weight->home - end;
    for (int64_t done = 0; weight->place && gap > 0 && done < weight->footprint; done += gap) {
      moved = link_->move(end + done, weight->home + done, std::min(gap, weight->footprint - done));
    }
    weight->home = std::exchange(end, end + weight->footprint);
    if (weight->place) weight->place = weight->home;
  }
  link_->wait(moved);
  return end;
}

void Pager::close() {
  const std::lock_guard lock(mutex_);
  drop_lost_holds();
  if (holds_ > 0) return;
  const Demand demand = demand_since(forecast_.end());
  lay_out(demand, {std::vector<bool>(demand.order.size())}, false);
  for (Weight& weight : weights_) {
    stop_compressing(weight);
    unpin(weight);
  }
  considered_.first = -1;
  uploader_ = std::make_unique<Uploader>(*link_, host_.pin_limit);
}

}  // namespace respool::stream

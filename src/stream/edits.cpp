#include <algorithm>
#include <cstring>

#include "base/add_once.h"
#include "stream/pager.h"
#include "weights/error.h"

namespace respool::stream {
namespace {

constexpr int64_t kComparedAtOnce = 4 << 20;
// More than the weights of one kernel. Saving a model asks for the address of each, and must not pin them all.
constexpr size_t kMaxLoans = 16;

}  // namespace

void Pager::write_back(Weight& weight) {
  if (!weight.edited) return;
  finish_work();
  download(weight, queues_[0]);
}

void Pager::download(Weight& weight, Stream queue) {
  HostCopy& host = *weight.host;
  const char* on_device = weight.place + host.skew();
  if (host.is_shared()) {
    // Only an op from before the sharing writes on the device, and the host may have other edits by now.
    std::vector<char>& before = weight.when_shared;
    for (size_t i = 0; i < before.size(); ++i) {
      if (on_device[i] != before[i]) host.address()[i] = before[i] = on_device[i];
    }
  } else if (!host.is_in_file() || differs_from_file(weight, queue)) {
    before_edit(weight);
    link_->download(host.overwrite(), on_device, host.bytes(), queue);
  }
  weight.edited = false;
}

// Most ops that may write do not, and a weight that is still the file's need not take host memory.
bool Pager::differs_from_file(const Weight& weight, Stream queue) {
  const HostCopy& host = *weight.host;
  const int64_t piece = std::min(kComparedAtOnce, host.bytes());
  const auto memory = std::make_unique_for_overwrite<char[]>(2 * piece);
  char* const from_device = memory.get();
  char* const from_file = from_device + piece;
  for (int64_t first = 0; first < host.bytes(); first += piece) {
    const int64_t count = std::min(piece, host.bytes() - first);
    link_->download(from_device, weight.place + host.skew() + first, count, queue);
    try {
      host.read(first, count, from_file);
    } catch (const weights::Error&) {  // the device has the only good copy
      return true;
    }
    if (std::memcmp(from_device, from_file, count) != 0) return true;
  }
  return false;
}

// The address of a weight that this thread has just come to hold.
char* Pager::current_address(Weight& weight) {
  const HostCopy& host = *weight.host;
  char* on_device = weight.place + host.skew();
  if (!host.is_shared() || std::memcmp(on_device, host.address(), host.bytes()) == 0) return on_device;
  if (weight.holders.size() > 1) return host.address();  // the others' copy must not change under them
  std::memcpy(on_device, host.address(), host.bytes());
  return on_device;
}

void Pager::hand_over(WeightId id) {
  const std::lock_guard lock(mutex_);
  Weight& weight = weights_[id];
  weight.edited |= !weight.holders.empty();
  write_back(weight);
  if (weight.holders.empty()) drop(weight);
  link_->wait(weight.sent);
  stop_compressing(weight);
  unpin(weight);
}

char* Pager::lend(WeightId id, Stream queue) {
  const std::lock_guard lock(mutex_);
  add_once(queues_, queue);
  Weight& weight = weights_[id];
  if (!weight.holders.empty() || (weight.home && weight.place && weight.ready_for)) {
    weight.edited = true;
    return weight.place + weight.host->skew();
  }
  drop(weight);
  link_->wait(weight.sent);
  has_lent_ = true;
  before_edit(weight);
  char* address = weight.host->edit();
  pin(weight);  // a kernel can reach only pinned memory
  if (std::erase(loans_, id) > 0 || !weight.pinned) pin_for_loan(id);
  return address;
}

void Pager::pin_for_loan(WeightId id) {
  end_loans(kMaxLoans - 1);
  loans_.push_back(id);
  Weight& weight = weights_[id];
  const std::span<char> pages = weight.host->pages();
  if (weight.pinned || !link_->pin(pages.data(), std::ssize(pages))) return;
  weight.pinned = true;
  usage_.pinned += std::ssize(pages);
}

void Pager::end_loans(size_t kept) {
  if (loans_.size() > kept) finish_work();
  for (; loans_.size() > kept; loans_.pop_front()) unpin(weights_[loans_.front()]);
}

void Pager::share(WeightId id) {
  const std::lock_guard lock(mutex_);
  Weight& weight = weights_[id];
  HostCopy& host = *weight.host;
  if (host.is_shared()) return;
  if (weight.holders.empty()) {
    write_back(weight);
    drop(weight);
    link_->wait(weight.sent);
    before_edit(weight);
  } else {
    before_edit(weight);
    weight.when_shared.assign(weight.place + host.skew(), weight.place + host.skew() + host.bytes());
    std::memcpy(host.overwrite(), weight.when_shared.data(), host.bytes());
    weight.edited = false;
  }
  host.share();
}

}  // namespace respool::stream

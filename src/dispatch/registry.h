#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <set>
#include <tuple>

#include "base/forks.h"
#include "dispatch/policy.h"

namespace respool {

// One way to run a call.
struct Offer {
  Family family = kPytorch;
  int implementation = -1;  // as `Registry::add` was told; -1 for the two that every kernel has, native and pytorch

  bool operator==(const Offer&) const = default;
};

// The implementations of the named kernels, which are known here by number. Any thread may use it.
class Registry {
 public:
  static Registry& global();

  void add(int kernel, Offer offer, Contract contract);

  // Records that the implementation missed this class on this processor. There it is offered for weaker classes only.
  void demote(int implementation, Processor processor, Precision missed);

  // What may take the call, best first. Within a family the newest comes first. The last is always `pytorch`.
  std::vector<Offer> offers(int kernel, const Demand& demand, const Policy& policy) const;

  // Appends all that `offers` depends on besides the call.
  void append_key(const Policy& policy, std::vector<int64_t>& key) const;

  // True once for each combination.
  bool is_first_choice(int kernel, Family family, Precision precision);

 private:
  struct Implementation {
    int kernel;
    Offer offer;
    Contract contract;
    std::vector<std::pair<Processor, Precision>> misses;
  };

  void changed(Precision claim);

  mutable ForkSafeMutex mutex_;
  std::vector<Implementation> implementations_;
  std::set<std::tuple<int, Family, Precision>> chosen_;
  std::array<std::atomic<int64_t>, 3> versions_{};  // by precision, so that a fast kernel leaves exact plans alone
};

}  // namespace respool

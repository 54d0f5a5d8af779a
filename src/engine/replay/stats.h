#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "dispatch/eligibility.h"
#include "engine/aten/fallback_reason.h"

// What `explain` tells, in Python and in C++.
namespace respool {

struct PlanStats {
  struct FusedKernel {
    std::string name;
    std::vector<std::string> ops;
    int64_t launches;
  };

  bool is_verified;
  bool uses_graph;
  std::string graph_problem;
  std::string fusion_problem;
  int64_t ops;
  int64_t steps;
  std::vector<FusedKernel> kernels;
  std::map<std::string, int64_t> algorithms;  // the launches of each that the tuner has chosen in ATen's place
  Precision precision;
  int64_t replays;
  double eager_us;
  double replay_us;
  int64_t scratch_bytes;
  int64_t state_bytes;
};

struct RegionStats {
  int64_t calls = 0;
  int64_t replayed_calls = 0;
  int64_t recordings = 0;
  int64_t ops = 0;  // of the last recording or replay
  bool last_replayed = false;
  std::optional<FallbackReason> reason;  // why a call last ran eager
};

}  // namespace respool

#pragma once

#include "engine/replay/program.h"
#include "engine/replay/tuner.h"

// A verified plan is made again, with more trials or at the model's precision, and replaced if that gives the same.
namespace respool {

// When the trials of matmuls and attention run. Stored verdicts count in any case.
enum class TuningTime { AtOnce, WhenRepaid, Never };

struct Retuning {
  Tuning tuning;
  int64_t replays = 0;  // of the plan, after which it starts
};

// What should follow a program that `tuner` has made, if anything. `wanted` is the model's precision.
std::optional<Retuning> next_tuning(const TrialTuner& tuner, Precision wanted, TuningTime time);

// False if two programs of one recording leave the same work to the same kernels.
bool differ_in_kernels(const Program& a, const Program& b);

// Makes a dry run of each. True if they give and write the same, or under another precision than `exact` nearly so.
bool can_replace(const Program& verified, const Program& other, std::span<const Input> inputs, Precision precision);

}  // namespace respool

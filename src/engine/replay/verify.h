#pragma once

#include "engine/aten/fallback_reason.h"
#include "engine/replay/program.h"

namespace respool {

struct Verdict {
  bool has_diverged = false;  // a host read gave another value, so nothing is known and the reference has not run
  std::optional<FallbackReason> failure;

  bool has_passed() const { return !has_diverged && !failure; }
};

// Runs a function without the caller's lock, such as the GIL.
using Unlocked = c10::function_ref<void(c10::function_ref<void()>)>;

// Makes a dry run of a program, then runs the code that it was recorded from, and compares the state that each leaves.
// `compare` is given the dry run's outputs. It returns whether they are the reference's, or throws a FallbackReason.
// An error of `run_reference` passes through. With a `log`, which `run_reference` fills, the dry run comes second.
Verdict verify(const Program& program, std::span<const Input> inputs, c10::function_ref<void()> run_reference,
               c10::function_ref<bool(Frame&)> compare, Unlocked unlocked, CollectiveLog* log = nullptr);

// Why a replay whose results differ is not used.
FallbackReason other_bits();

}  // namespace respool

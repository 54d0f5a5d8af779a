#pragma once

#include <functional>

#include "engine/launch/launch.h"

namespace respool {

// Another way to get an op's first result: a kernel, or else the op with an `Algorithm`.
struct Alternative {
  Op op;
  std::optional<Kernel> kernel;
};

// Runs a candidate, or what it would replace, on a trial's memory.
using Launcher = std::function<void(Frame&)>;

inline Launcher launcher_of(ReadyKernel kernel) {
  return [kernel = std::move(kernel)](Frame& frame) { kernel.run(frame); };
}

inline Launcher launcher_of(Op op) {
  return [op = std::move(op)](Frame& frame) {
    TORCH_CHECK(run_op(op, frame), op.name, " gave another layout than when it was recorded");
  };
}

// A launcher for each way, whose kernels are compiled together.
std::vector<Launcher> launchers_of(const Tape& tape, const std::vector<Alternative>& ways, Extents extents);

}  // namespace respool

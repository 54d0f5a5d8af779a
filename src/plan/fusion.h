#pragma once

#include "plan/plan.h"

// The two halves of `fuse`.
namespace respool {

// Bounds a kernel's registers, parameters and compile time.
inline constexpr size_t kMostNodes = 96;

// Makes a step of each op or lowered kernel. A kernel computes what it would load, where that saves work.
// The producers' stores stay, dead or not.
std::vector<Step> inline_producers(const Tape& tape, const Lowerings& lowerings);

// Joins kernels that run over the same elements into one with several stores.
void merge_kernels(const Tape& tape, std::vector<Step>& steps);

// Appends `nodes` to a kernel, with each load replaced by the node that `load` returns. Returns where each went.
std::vector<int> append_nodes(Kernel& kernel, const std::vector<Node>& nodes,
                              const std::function<int(const Node&)>& load);

}  // namespace respool

#pragma once

#include "plan/plan.h"

// The parts of `fuse`.
namespace respool {

// Bounds a kernel's registers, parameters and compile time.
inline constexpr size_t kMaxNodes = 96;

// Copies and fills add stores and ops without adding nodes. Planning takes longer for each one that a kernel has.
inline constexpr size_t kMaxStores = 32;
inline constexpr size_t kMaxOps = 256;

// Steps that a kernel may move; further would hold its buffers for too long.
inline constexpr int kReach = 24;

// Runs the next three functions in order, and drops the stores that become dead.
std::vector<Step> join_kernels(const Tape& tape, const Lowerings& lowerings);

// Makes a step of each op or lowered kernel. A kernel computes what it would load, where that saves work.
// The producers' stores stay, dead or not.
std::vector<Step> inline_producers(const Tape& tape, const Lowerings& lowerings);

// Joins kernels that run over the same elements into one with several stores.
void merge_kernels(const Tape& tape, std::vector<Step>& steps);

// Makes a staged kernel of each reduction and the kernels that work on its rows before and after it.
void join_rows(const Tape& tape, std::vector<Step>& steps);

// True if a kernel's step and another give the same in either order.
bool commutes(const Tape& tape, const Step& kernel, const Step& other);

bool intersect(const std::vector<BufferId>& a, const std::vector<BufferId>& b);

// True if a launch costs more than repeated arithmetic or scattered accesses would.
bool is_small(const Kernel& kernel, Device device);

// True if it does no harm to run a kernel in rows that start at dimension `first`.
bool walks_rows_well(const Kernel& kernel, size_t first, const Tape& tape);

// Appends `nodes` to a kernel, with each load replaced by the node that `load` returns. Returns where each went.
std::vector<int> append_nodes(Kernel& kernel, const std::vector<Node>& nodes,
                              const std::function<int(const Node&)>& load);

}  // namespace respool

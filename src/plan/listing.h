#pragma once

#include <functional>
#include <string>
#include <vector>

#include "plan/plan.h"

// Tapes, plans and kernels as text for people.
namespace respool {

struct ListedFile {
  std::string name;
  std::string text;
};

// What only the engine and its driver know about an op.
struct OpWords {
  // Its arguments, given the text of each of its `args`.
  std::function<std::string(const Op&, const std::vector<std::string>&)> arguments;
  std::function<std::string(Site)> where;
};

// Makes the plan again from its tape. Returns the tape, what each pass left, and the source of each distinct kernel.
// The last listing and the kernels are those of `in_use`, which a capture may have scheduled again since.
std::vector<ListedFile> list_passes(const Tape& tape, PlanOptions options, const Plan& in_use, const OpWords& words);

// The description that a CPU runs, and that CUDA source is generated from. Buffers are numbered by their first use.
std::string list_kernel(Kernel kernel);

}  // namespace respool

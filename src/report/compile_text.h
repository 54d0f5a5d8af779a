#pragma once

#include <string_view>

#include "report/compile_model.h"

// Reading the texts that torch.compile prints.
namespace respool::report {

std::vector<std::string_view> lines_of(std::string_view text);

struct GeneratedCode {
  std::string kind;  // "inference", "forward" or "backward"
  std::vector<KernelLaunch> launches;
  std::vector<GraphBuffer> buffers;  // those that it allocates
};
GeneratedCode read_generated_code(std::string_view source);

// The calls of a printed FX graph, with their lines. A printed graph names no modules.
std::vector<GraphNode> read_printed_graph(std::string_view text);

// The leaves of a tree of guards.
std::vector<std::string> read_guards(std::string_view tree);

GraphBreak read_graph_break(std::string_view text);

}  // namespace respool::report

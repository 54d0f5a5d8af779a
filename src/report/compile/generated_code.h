#pragma once

#include <string_view>

#include "report/compile/model.h"

// Reading the texts that torch.compile prints.
namespace respool::report {

std::vector<std::string_view> lines_of(std::string_view text);

// What lies between the first `opening` and the next `closing`, or the end, without spaces around it.
std::string_view text_between(std::string_view text, std::string_view opening, std::string_view closing);
std::vector<std::string> comma_list(std::string_view text);
// The dotted name that a text starts with.
std::string_view leading_name(std::string_view text);

// With 0 bytes if a size is symbolic.
GraphBuffer temporary_buffer(std::string_view name, std::string_view dtype, std::vector<std::string> shape);
// Takes what a comment of generated code says about the launch below it.
void read_launch_comment(std::string_view text, KernelLaunch& launch);

struct GeneratedCode {
  std::string kind;  // "inference", "forward" or "backward"
  std::vector<KernelLaunch> launches;
  std::vector<GraphBuffer> buffers;  // those that it allocates
  bool has_entry = false;            // the function that launches the kernels was found
};
GeneratedCode read_generated_code(std::string_view source);

// The calls of a printed FX graph, with their lines. A printed graph names no modules.
std::vector<GraphNode> read_printed_graph(std::string_view text);

// The leaves of a tree of guards.
std::vector<std::string> read_guards(std::string_view tree);

GraphBreak read_graph_break(std::string_view text);

}  // namespace respool::report

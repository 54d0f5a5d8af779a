#pragma once

#include "report/compile/model.h"
#include "report/io/json_stream.h"

// Giving each kernel its ops, and each op its module and its line.
namespace respool::report {

// What came with a graph, as JSON. Either can be missing.
struct Provenance {
  std::string lowering;       // from respool's hooks
  bool is_saved = false;      // by an earlier compile, possibly of another model with the same graph
  std::string node_mappings;  // from Inductor's own tracking
};

// Parses a record of respool's hooks. Throws BadValue, also if a later release wrote it.
Json parse_hook_record(simdjson::dom::parser& parser, const std::string& text);
std::vector<GraphNode> nodes_at(Json object, std::string_view key);

// Fills in all that follows from the graph's source. `nodes` are those of its Dynamo graph.
void join_kernels(CompiledGraph& graph, const std::vector<GraphNode>& nodes, const Provenance& provenance);

// The modules and the lines of the ops that do a kernel's work. Views do none.
struct KernelSites {
  std::vector<std::string> modules;
  std::vector<std::string> lines;
};
KernelSites sites_of(const KernelLaunch& launch);

}  // namespace respool::report

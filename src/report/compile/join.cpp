#include "report/compile/join.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "base/add_once.h"
#include "report/compile/cpp_wrapper.h"
#include "report/compile/generated_code.h"

namespace respool::report {
namespace {

using NodesByName = std::map<std::string_view, const GraphNode*>;

NodesByName by_name(const std::vector<GraphNode>& nodes) {
  NodesByName index;
  for (const GraphNode& node : nodes) index.try_emplace(node.name, &node);
  return index;
}

std::vector<std::string> texts_at(Json object, std::string_view key) {
  std::vector<std::string> texts;
  for_each_at(object, key, [&](Json text) { texts.emplace_back(text_of(text, key)); });
  return texts;
}

bool flag_at(Json object, std::string_view key) {
  bool flag = false;
  return !object[key].get(flag) && flag;
}

// The lowering and the source both have a function's launches in order, and either may have some that the other lacks.
void take_lowering(CompiledGraph& graph, Json lowering) {
  std::map<std::pair<std::string, std::string>, std::vector<size_t>> places;  // by function and name; the last first
  for (size_t i = graph.launches.size(); i-- > 0;)
    places[{graph.launches[i].function, graph.launches[i].name}].push_back(i);
  const bool is_python = !graph.launches.empty();
  for_each_at(lowering, "launches", [&](Json json) {
    const std::string name(text_at(json, "name"));
    std::vector<size_t>& left = places[{std::string(text_at(json, "function")), name}];
    if (left.empty() && is_python) return;
    if (left.empty()) {
      left.push_back(graph.launches.size());
      graph.launches.push_back({name, name.find('.') == std::string::npos ? name.substr(0, name.find('_')) : "extern"});
    }
    KernelLaunch& launch = graph.launches[left.back()];
    left.pop_back();
    launch.ops = nodes_at(json, "ops");
    launch.nodes = texts_at(json, "nodes");
    launch.bytes = number_at(json, "bytes");
  });
  graph.buffers.clear();
  for_each_at(lowering, "buffers", [&](Json json) {
    const auto text = [&](std::string_view key) { return std::string(text_at(json, key)); };
    graph.buffers.push_back(
        {text("name"), text("kind"), text("dtype"), texts_at(json, "shape"), number_at(json, "bytes")});
  });
  for_each_at(lowering, "fusions", [&](Json json) {
    const auto text = [&](std::string_view key) { return std::string(text_at(json, key)); };
    graph.fusions.push_back({text("first"), text("second"), flag_at(json, "fused"), text("reason")});
  });
}

// Inductor's cache looks only at the ops, so a hit may have been compiled for other modules in other files. Where the
// two Dynamo graphs do the same, their nodes pair up by position.
void move_to_this_model(CompiledGraph& graph, const std::vector<GraphNode>& then, const std::vector<GraphNode>& now) {
  const auto same_target = [](const GraphNode& a, const GraphNode& b) { return a.target == b.target; };
  const bool are_alike = std::equal(then.begin(), then.end(), now.begin(), now.end(), same_target);
  std::map<std::pair<std::string, std::string>, const GraphNode*> by_origin;  // with its line: subgraphs reuse names
  std::map<std::pair<std::optional<std::string>, std::string>, const GraphNode*> by_site;  // null if it is ambiguous
  for (size_t i = 0; are_alike && i < now.size(); ++i) {
    by_origin[{then[i].name, then[i].where}] = &now[i];
    const GraphNode*& counterpart = by_site.try_emplace({then[i].module, then[i].where}, &now[i]).first->second;
    if (counterpart && (counterpart->module != now[i].module || counterpart->where != now[i].where))
      counterpart = nullptr;
  }
  for (KernelLaunch& launch : graph.launches) {
    for (GraphNode& op : launch.ops) {
      const GraphNode* counterpart = by_site[{op.module, op.where}];
      if (!counterpart) counterpart = by_origin[{op.origin, op.where}];
      op.module = counterpart ? counterpart->module : std::nullopt;
      op.where = counterpart ? counterpart->where : "";
    }
  }
  if (!are_alike)
    graph.notes.emplace_back(
        "The cache entry was compiled from another function, so its ops have no modules and no lines.");
}

// With INDUCTOR_PROVENANCE set, each launch has a handle that leads to post-grad nodes, and those to Dynamo's.
void take_mappings(CompiledGraph& graph, const NodesByName& dynamo, const std::string& text) {
  simdjson::dom::parser parser;
  Json kernels;
  Json origins;
  Json mappings;
  if (parser.parse(text).get(mappings) || mappings["cppCodeToPost"].get(kernels) || mappings["postToPre"].get(origins))
    return;
  const std::vector<GraphNode> printed = read_printed_graph(graph.post_grad);
  const NodesByName post_grad = by_name(printed);
  std::map<std::string_view, int> counts;
  for (const KernelLaunch& launch : graph.launches) ++counts[launch.name];
  for (KernelLaunch& launch : graph.launches) {
    // Earlier versions go by the kernel's name, under which they mix the nodes of all its launches.
    const bool has_no_handle = launch.debug_handle.empty();
    if (!launch.ops.empty() || (has_no_handle && counts[launch.name] > 1)) continue;
    for (const std::string& name : texts_at(kernels, has_no_handle ? launch.name : launch.debug_handle)) {
      const auto node = post_grad.find(name);
      if (node == post_grad.end()) continue;
      GraphNode& op = launch.ops.emplace_back(*node->second);
      for (const std::string& origin : texts_at(origins, name)) {
        const auto found = dynamo.find(origin);
        if (found != dynamo.end())
          std::tie(op.module, op.where) = std::tie(found->second->module, found->second->where);
      }
    }
  }
}

// Above a Triton or an extern launch, a comment lists Dynamo's nodes. In a backward graph or a subgraph it lists
// others.
void take_comments(KernelLaunch& launch, const NodesByName& dynamo, bool is_backward) {
  const bool is_outermost = launch.function == "call" || launch.function.starts_with("partition_");
  for (const std::string& name : launch.source_nodes) {
    const auto found = dynamo.find(name);
    if (found == dynamo.end() || is_backward || !is_outermost) continue;
    if (launch.kind == "extern") launch.ops.clear();  // those before the last made its inputs
    launch.ops.push_back(*found->second);
  }
  if (!launch.ops.empty()) return;
  for (const std::string& target : launch.aten_ops) launch.ops.push_back({.target = target});
}

}  // namespace

Json parse_hook_record(simdjson::dom::parser& parser, const std::string& text) {
  Json json;
  if (const auto error = parser.parse(text).get(json))
    throw BadValue{fmt::format("this is not valid JSON: {}", simdjson::error_message(error))};
  if (const double version = number_at(json, "format_version"); version > kCompileFormatVersion) {
    throw BadValue{fmt::format("this record has format version {}, and this respool reads up to {}. Upgrade respool",
                               version, kCompileFormatVersion)};
  }
  return json;
}

std::vector<GraphNode> nodes_at(Json object, std::string_view key) {
  std::vector<GraphNode> nodes;
  for_each_at(object, key, [&](Json json) {
    const auto text = [&](std::string_view field) { return std::string(text_at(json, field)); };
    GraphNode& node = nodes.emplace_back(
        GraphNode{text("name"), text("target"), {}, text("where"), text("origin"), flag_at(json, "is_view")});
    if (json["module"].is_string()) node.module = text("module");
  });
  return nodes;
}

void join_kernels(CompiledGraph& graph, const std::vector<GraphNode>& nodes, const Provenance& provenance) {
  const auto take_code = [&] {
    GeneratedCode code = read_generated_code(graph.source);
    graph.kind = code.kind;
    // A lowering lists the launches of a C++ wrapper by itself.
    if (!code.has_entry && provenance.lowering.empty()) code = read_cpp_wrapper(graph.source);
    graph.has_unread_kernels = !code.has_entry && provenance.lowering.empty();
    graph.launches = std::move(code.launches);
    graph.buffers = std::move(code.buffers);
    graph.fusions.clear();
  };
  take_code();
  try {
    if (simdjson::dom::parser parser; !provenance.lowering.empty()) {
      const Json lowering = parse_hook_record(parser, provenance.lowering);
      take_lowering(graph, lowering);
      if (provenance.is_saved && !nodes.empty()) move_to_this_model(graph, nodes_at(lowering, "nodes"), nodes);
      graph.provenance = provenance.is_saved ? "saved" : "lowering";
    }
  } catch (const BadValue& bad) {
    take_code();
    graph.notes.push_back(fmt::format("The record of its lowering cannot be read: {}.", bad.problem));
  }

  const NodesByName dynamo = by_name(nodes);
  if (!provenance.node_mappings.empty()) take_mappings(graph, dynamo, provenance.node_mappings);
  size_t unknown = 0;
  for (KernelLaunch& launch : graph.launches) {
    if (launch.ops.empty()) take_comments(launch, dynamo, graph.kind == "backward");
    unknown += sites_of(launch).lines.empty();
  }
  if (graph.provenance != "none" || graph.launches.empty()) return;
  if (unknown < graph.launches.size()) graph.provenance = "comments";
  const std::string advice = fmt::format(" For all of it, compile under respool.inspect_compile{}.",
                                         graph.cache == "hit" ? " with an empty TORCHINDUCTOR_CACHE_DIR" : "");
  graph.notes.push_back(fmt::format(
      "{} no provenance. {} of its {} kernels have ops and lines from comments in the code, and it has no fusion "
      "decisions.{}",
      graph.cache == "hit" ? "This cache hit carries" : "This graph has", graph.launches.size() - unknown,
      graph.launches.size(), graph.is_ahead_of_time ? "" : advice));
}

KernelSites sites_of(const KernelLaunch& launch) {
  KernelSites sites;
  for (const bool views : {false, true}) {
    for (const GraphNode& op : launch.ops) {
      if (op.is_view != views) continue;
      if (op.module) add_once(sites.modules, *op.module);
      if (!op.where.empty()) add_once(sites.lines, op.where);
    }
    if (!sites.modules.empty() || !sites.lines.empty()) break;
  }
  return sites;
}

}  // namespace respool::report

#include <algorithm>

#include "report/compile/generated_code.h"
#include "report/compile/join.h"
#include "report/compile/writers.h"
#include "report/io/error.h"
#include "report/io/json_writer.h"

namespace respool::report {
namespace {

void put_texts(JsonWriter& json, std::string_view key, const std::vector<std::string>& texts) {
  json.open(key, '[');
  for (const std::string& text : texts) json.text("", text);
  json.close(']');
}

template <typename Item, typename Writer>
void put_objects(JsonWriter& json, std::string_view key, const std::vector<Item>& items, const Writer& write) {
  json.open(key, '[');
  for (const Item& item : items) {
    json.open("", '{');
    write(item);
    json.close('}');
  }
  json.close(']');
}

void put_launches(JsonWriter& json, const std::vector<KernelLaunch>& launches) {
  put_objects(json, "kernels", launches, [&](const KernelLaunch& launch) {
    const KernelSites sites = sites_of(launch);
    json.text("name", launch.name);
    json.text("kind", launch.kind);
    json.number("line", launch.line);
    json.open("definition", '[');
    json.number("", launch.first_line);
    json.number("", launch.last_line);
    json.close(']');
    json.number("bytes", launch.bytes);
    put_texts(json, "modules", sites.modules);
    put_texts(json, "where", sites.lines);
    put_texts(json, "nodes", launch.nodes);
    put_objects(json, "ops", launch.ops, [&](const GraphNode& op) {
      json.text("name", op.name);
      json.text("target", op.target);
      op.module ? json.text("module", *op.module) : json.literal("module", "null");
      json.text("where", op.where);
    });
  });
}

void put_frame(JsonWriter& json, const CompiledFrame& frame) {
  json.text("compile_id", frame.id);
  json.text("function", frame.function);
  json.text("module_type", frame.module_type);
  json.text("where", frame.where);
  json.literal("resumed", frame.resumed ? "true" : "false");
  json.text("thread", frame.thread);
  json.number("seconds", frame.duration / 1e6);
  json.text("error", frame.error);
  put_objects(json, "graph_breaks", frame.breaks, [&](const GraphBreak& entry) {
    json.text("reason", entry.reason);
    json.text("where", entry.where);
    json.text("details", entry.details);
  });
  put_texts(json, "recompile_reasons", frame.recompile_reasons);
  put_texts(json, "guards", read_guards(frame.guard_tree));
  json.text("dynamo_graph", frame.dynamo_graph);
}

void put_graph(JsonWriter& json, const CompiledGraph& graph) {
  json.number("frame", static_cast<double>(graph.frame));
  json.text("kind", graph.kind);
  json.text("cache", graph.cache);
  json.text("provenance", graph.provenance);
  json.number("seconds", graph.duration / 1e6);
  json.text("error", graph.error);
  json.text("folder", graph.folder);
  json.number("lowering", graph.lowering);
  put_texts(json, "notes", graph.notes);
  put_launches(json, graph.launches);
  put_objects(json, "buffers", graph.buffers, [&](const GraphBuffer& buffer) {
    json.text("name", buffer.name);
    json.text("kind", buffer.kind);
    json.text("dtype", buffer.dtype);
    put_texts(json, "shape", buffer.shape);
    json.number("bytes", buffer.bytes);
  });
  put_objects(json, "fusions", graph.fusions, [&](const FusionDecision& fusion) {
    json.text("first", fusion.first);
    json.text("second", fusion.second);
    json.literal("fused", fusion.fused ? "true" : "false");
    json.text("reason", fusion.reason);
  });
  json.text("post_grad", graph.post_grad);
  json.text("source", graph.source);
}

}  // namespace

std::string compiles_as_json(const Compiles& compiles) {
  JsonWriter json;
  json.open("", '{');
  json.number("compile_format_version", kCompileFormatVersion);
  put_texts(json, "warnings", compiles.warnings);
  put_objects(json, "frames", compiles.frames, [&](const CompiledFrame& frame) { put_frame(json, frame); });
  put_objects(json, "graphs", compiles.graphs, [&](const CompiledGraph& graph) { put_graph(json, graph); });
  json.close('}');
  return json.take();
}

std::string compiles_as_timeline(const Compiles& compiles) {
  std::string lines;
  for (const CompileEvent& event : compiles.events) {
    JsonWriter json;
    json.open("", '{');
    json.number("format_version", kCompileFormatVersion);
    json.text("kind", event.kind);
    json.text("name", event.name);
    event.frame < 0 ? json.literal("frame", "null") : json.number("frame", event.frame);
    json.text("compile_id", event.frame < 0 ? "" : compiles.frames[event.frame].id);
    json.text("thread", event.thread);
    json.number("depth", event.depth);
    json.number("start_us", event.start);
    json.number("duration_us", event.duration);
    json.open("files", '[');
    for (const size_t file : event.files) json.text("", compiles.files[file].path);
    json.close(']');
    json.close('}');
    std::string line = json.take();
    std::erase(line, '\n');
    lines += line + '\n';
  }
  return lines;
}

std::string launches_as_json(std::string source, const std::string& nodes, std::string lowering) {
  CompiledGraph graph{.source = std::move(source)};
  try {
    simdjson::dom::parser parser;
    join_kernels(graph, nodes_at(parse_hook_record(parser, nodes), "nodes"), {std::move(lowering), true});
  } catch (const BadValue& bad) {
    throw Error(bad.problem);
  }
  // The caller puts Python around each line, which it cannot do inside a C++ wrapper.
  if (!read_generated_code(graph.source).has_entry) {
    for (KernelLaunch& launch : graph.launches) launch.line = 0;
  }
  JsonWriter json;
  json.open("", '{');
  put_launches(json, graph.launches);
  json.close('}');
  return json.take();
}

}  // namespace respool::report

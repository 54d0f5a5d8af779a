#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

// What torch.compile made. Times are in microseconds from the log's first record, and lines count from 1.
namespace respool::report {

inline constexpr int kCompileFormatVersion = 1;

// A node of Dynamo's graph or of the post-grad graph.
struct GraphNode {
  std::string name;
  std::string target;
  std::optional<std::string> module;  // from a variable of the function, as "self.fc"; empty for the function's own
  std::string where;
  std::string origin;  // the node of Dynamo's graph that a post-grad node was made from
  bool is_view = false;
};

// A call of a kernel in generated code.
struct KernelLaunch {
  std::string name;
  std::string kind;      // "extern", or the back end that generated it
  std::string function;  // of the generated code, that it is in
  int line = 0;
  int first_line = 0;  // of a generated kernel's definition
  int last_line = 0;
  double bytes = 0;
  std::vector<GraphNode> ops;
  std::vector<std::string> nodes;  // the scheduler's

  // What the comments above the launch say.
  std::vector<std::string> source_nodes;
  std::vector<std::string> aten_ops;
  std::string debug_handle;
};

struct GraphBuffer {
  std::string name;
  std::string kind;
  std::string dtype;
  std::vector<std::string> shape;
  double bytes = 0;
};

struct FusionDecision {
  std::string first;
  std::string second;
  bool fused = false;
  std::string reason;
};

struct GraphBreak {
  std::string reason;
  std::string where;
  std::string details;
};

// One compile of one function by Dynamo.
struct CompiledFrame {
  std::string id;
  std::string function;
  std::string where;
  std::string module_type;
  std::string owner = "self";  // the variable that holds its module
  std::string thread;
  std::string error;
  std::string folder;
  bool resumed = false;
  bool started = false;  // within the log
  bool finished = false;
  double duration = 0;
  std::string dynamo_graph;
  std::string guard_tree;
  std::vector<GraphNode> nodes;
  std::vector<GraphBreak> breaks;
  std::vector<std::string> recompile_reasons;
};

struct CompiledGraph {
  size_t frame = 0;
  std::string kind = "dynamo";
  std::string cache = "off";
  std::string provenance = "none";
  std::string error;
  std::string folder;
  bool is_ahead_of_time = false;    // by AOTInductor
  bool has_unread_kernels = false;  // Inductor compiled it, but the log does not tell its launches
  double duration = 0;
  int lowering = -1;  // which of the log's records of a lowering is its own
  std::string post_grad;
  std::string source;
  std::vector<KernelLaunch> launches;
  std::vector<GraphBuffer> buffers;
  std::vector<FusionDecision> fusions;
  std::vector<std::string> notes;
};

struct CompileEvent {
  std::string kind;  // "stage", "artifact", "graph_break", "recompile", "cache" or "error"
  std::string name;
  std::string thread;
  int frame = -1;
  int depth = 0;
  double start = 0;
  double duration = 0;
  std::vector<size_t> files;
};

struct CompileFile {
  std::string path;  // inside the folder
  std::string text;
};

struct Compiles {
  std::vector<CompiledFrame> frames;
  std::vector<CompiledGraph> graphs;  // in order of compilation
  std::vector<CompileEvent> events;
  std::vector<CompileFile> files;
  std::vector<std::string> warnings;
};

}  // namespace respool::report

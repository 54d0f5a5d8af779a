#include "report/compile/log.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "base/names.h"
#include "report/compile/generated_code.h"
#include "report/compile/join.h"
#include "report/compile/records.h"
#include "report/io/text.h"

namespace respool::report {
namespace {

constexpr int kDeepestStage = 64;

std::string compile_id_in(Json metadata) {
  const auto number = [&](std::string_view key) { return whole_number_of(number_at(metadata, key, -1), key, -1); };
  const int autograd = number("compiled_autograd_id");
  const std::string frame =
      number("frame_id") < 0 ? "" : fmt::format("{}/{}", number("frame_id"), number("frame_compile_id"));
  return autograd < 0 ? frame : fmt::format("!{}{}{}", autograd, frame.empty() ? "" : "/", frame);
}

// Several reasons for a recompile come as a JSON list, and in torch 2.10 so does a single one.
std::string joined_reasons(const std::string& payload) {
  simdjson::dom::parser parser;
  simdjson::dom::array reasons;
  if (parser.parse(payload).get(reasons)) return payload;
  std::string text;
  for (const Json reason : reasons) text += fmt::format("{}\n", text_of(reason, "a reason for a recompile"));
  return text;
}

// What follows a graph break is compiled as torch_dynamo_resume_in_NAME_at_LINE.
void name_frame(CompiledFrame& frame, std::string_view name, std::string_view where) {
  constexpr std::string_view kResume = "torch_dynamo_resume_in_";
  frame.where = where;
  frame.resumed = name.starts_with(kResume) && has_any(name.substr(kResume.size()), {"_at_"});
  if (frame.resumed) {
    name.remove_prefix(kResume.size());
    frame.where = fmt::format("{}:{}", where.substr(0, where.rfind(':')), name.substr(name.rfind("_at_") + 4));
    name = name.substr(0, name.rfind("_at_"));
  }
  frame.function = name;
}

std::string as_folder_name(std::string_view text) {
  std::string name;
  for (const unsigned char symbol : text.substr(0, 48)) {
    if (std::isalnum(symbol) || symbol == '_') name += static_cast<char>(symbol);
  }
  return name.empty() ? "graph" : name;
}

class CompileLogReader {
 public:
  void read(const std::string& path) {
    InputFile source(path);
    strings_.clear();
    frames_.clear();
    if (!read_records(source, [&](LogRecord& record) { add(record); })) {
      all_.warnings.push_back(path + " is cut short: its last record is left out.");
    }
    for (auto& [thread, stages] : stages_) {
      while (!stages.empty()) end_stage(stages);
    }
  }

  Compiles finish() {
    for (size_t frame = 0; frame < all_.frames.size(); ++frame) finish_frame(frame);
    std::vector<size_t> order(all_.graphs.size());
    for (size_t i = 0; i < order.size(); ++i) order[i] = i;
    std::ranges::stable_sort(order, {}, [&](size_t graph) { return pending_[graph].order; });
    std::vector<CompiledGraph> graphs;
    graphs.reserve(order.size());
    for (const size_t graph : order) graphs.push_back(std::move(all_.graphs[graph]));
    all_.graphs = std::move(graphs);
    return std::move(all_);
  }

 private:
  // Folders are named at the end, when functions and kinds of graph are known.
  struct Pending {
    size_t order = 0;
    std::vector<size_t> files;
  };
  struct PendingFrame : Pending {
    std::vector<size_t> graphs;
    std::string input_graph;  // that Inductor was given without Dynamo
  };
  struct PendingGraph : Pending {
    std::string code_path;
    std::string node_mappings;
    std::map<std::string, std::pair<int, Provenance>> lowerings;  // with their numbers, by the path of their code
    bool is_lazy = false;  // a backward graph that was compiled when it was first needed
    bool is_closed = false;
  };
  struct Stage {
    size_t event;
    double clock;  // torch's own, which is finer than the log's
  };

  void add(LogRecord& record) {
    static const std::set<std::string_view> kKinds = {"str",
                                                      "artifact",
                                                      "chromium_event",
                                                      "dynamo_start",
                                                      "dynamo_output_graph",
                                                      "dynamo_cpp_guards_str",
                                                      "aot_joint_graph",
                                                      "aot_forward_graph",
                                                      "aot_backward_graph",
                                                      "aot_inference_graph",
                                                      "inductor_post_grad_graph",
                                                      "inductor_output_code",
                                                      "graph_dump",
                                                      "compilation_metrics",
                                                      "bwd_compilation_metrics"};
    if (count_++ == 0) origin_ = record.time;
    if (!kKinds.contains(record.kind)) return;
    Json metadata;
    if (const auto error = parser_.parse(record.metadata).get(metadata)) {
      throw BadValue{fmt::format("this is not valid JSON: {}", simdjson::error_message(error))};
    }
    Json body;
    if (metadata[record.kind].get(body)) return;
    now_ = std::max(now_, record.time - origin_);
    process_ = record.process;
    thread_ = text_at(metadata, "thread");
    id_ = compile_id_in(metadata);
    if (record.kind == "str") return add_string(body);
    if (record.kind == "chromium_event") return add_stage(record.payload);
    const std::string name(is_one_of(record.kind, {"artifact", "graph_dump"}) ? text_at(body, "name") : record.kind);
    if (name == "before_pre_grad_graph" && id_.empty()) return begin_direct_compile(record.payload);
    if (is_one_of(name, {"inductor_aot_wrapper_code", "inductor_aot_kernel_code", "inductor_aot_code"})) {
      return add_aot_code(metadata, record.payload, name == "inductor_aot_kernel_code");
    }
    if (record.kind == "graph_dump") return;
    if (!add_to_frame(name, body, record.payload)) add_to_graph(name, body, record.payload);
  }

  void add_string(Json pair) {
    const simdjson::dom::array items = list_of(pair, "str");
    if (items.size() != 2) throw BadValue{"str must be a text and its number"};
    strings_[number_of(items.at(1).value_unsafe(), "a string's number")] =
        text_of(items.at(0).value_unsafe(), "a string");
  }

  // Ids start again after torch.compiler.reset(), so a record that `opens` a compile never joins a finished one.
  size_t frame_index(bool opens = false) {
    const auto [place, is_new] =
        frames_.try_emplace(process_ + " " + (id_.empty() ? thread_ : id_), all_.frames.size());
    if (is_new || (opens && (all_.frames[place->second].finished || !all_.frames[place->second].started))) {
      place->second = all_.frames.size();
      all_.frames.push_back({.id = id_, .thread = thread_, .started = opens});
      pending_frames_.emplace_back();
    }
    return place->second;
  }

  // Compiles that Dynamo did not start, such as AOTInductor's, have no id, so only their order parts them.
  void begin_direct_compile(const std::string& graph) {
    const size_t last = frame_index();
    if (all_.frames[last].finished || !pending_frames_[last].graphs.empty()) frames_.erase(process_ + " " + thread_);
    pending_frames_[frame_index()].input_graph = graph;
  }

  // AOTInductor writes a wrapper and then its C++ kernels, which are kept as one source.
  void add_aot_code(Json metadata, const std::string& code, bool is_kernels) {
    const size_t index = open_graph();
    CompiledGraph& graph = all_.graphs[index];
    graph.source = is_kernels ? graph.source + "\n" + code : code;
    graph.is_ahead_of_time = true;
    add_event("artifact", "inductor_aot_code", pending_[index], "inductor_output.cpp", graph.source);
    CompiledFrame& frame = all_.frames[graph.frame];
    if (!frame.function.empty()) return;
    frame.function = "AOTInductor";
    frame.dynamo_graph = pending_frames_[graph.frame].input_graph;
    if (!frame.dynamo_graph.empty()) {
      add_event("artifact", "exported_graph", pending_frames_[graph.frame], "dynamo_graph.py", frame.dynamo_graph);
    }
    for_each_at(metadata, "stack", [&](Json call) {
      const std::string& file = strings_[number_at(call, "filename")];
      if (!has_any(file, {"/torch/", "/contextlib.py"}))
        frame.where = fmt::format("{}:{}", file, number_at(call, "line"));
    });
  }

  bool add_to_frame(const std::string& name, Json body, std::string& payload) {
    const auto frame = [&]() -> CompiledFrame& { return all_.frames[frame_index()]; };
    const auto keep = [&](std::string_view kind, std::string_view title, std::string file) {
      add_event(kind, title, pending_frames_[frame_index()], std::move(file), payload);
    };
    if (name == "dynamo_start") {
      CompiledFrame& started = all_.frames[frame_index(true)];
      for_each_at(body, "stack", [&](Json call) {
        name_frame(started, text_at(call, "name"),
                   fmt::format("{}:{}", strings_[number_at(call, "filename")], number_at(call, "line")));
      });
    } else if (name == "recompile_reasons") {
      std::vector<std::string>& reasons = all_.frames[frame_index(true)].recompile_reasons;
      const std::string text = joined_reasons(payload);
      for (const std::string_view line : lines_of(text)) {
        // Each starts with the id of the compile whose guard failed. A stack may follow it.
        if (reasons.empty() || line.find_first_of("!0123456789") == 0) reasons.emplace_back(trimmed(line));
      }
      keep("recompile", reasons.empty() ? "" : reasons[0], "recompile_reasons.txt");
    } else if (name == "dynamo_graph_break_reason") {
      const GraphBreak found = read_graph_break(payload);
      const auto is_same = [&](const GraphBreak& other) {
        return other.where == found.where && other.reason == found.reason;
      };
      if (std::ranges::any_of(frame().breaks, is_same)) return true;
      frame().breaks.push_back(found);
      keep("graph_break", found.reason, fmt::format("graph_break_{}.txt", frame().breaks.size()));
    } else if (name == "dynamo_output_graph") {
      frame().dynamo_graph = payload;
      pending_frames_[frame_index()].order = count_;
      keep("artifact", name, "dynamo_graph.py");
    } else if (name == "respool_nodes") {
      add_nodes(frame(), payload);
    } else if (name.starts_with("aot_") && name.ends_with("_graph") && name == as_folder_name(name)) {
      keep("artifact", name, name + ".py");
    } else if (name == "dynamo_cpp_guards_str") {
      frame().guard_tree = payload;
      keep("artifact", "guards", "guards.txt");
    } else if (name == "dynamo_error") {
      keep("error", name, "error.txt");
    } else if (name.ends_with("compilation_metrics")) {
      add_metrics(body, name.starts_with("bwd_"));
    } else {
      return false;
    }
    return true;
  }

  static void add_nodes(CompiledFrame& frame, const std::string& payload) {
    simdjson::dom::parser parser;
    const Json facts = parse_hook_record(parser, payload);
    name_frame(frame, text_at(facts, "function"), text_at(facts, "where"));
    frame.owner = text_at(facts, "owner");
    frame.module_type = text_at(facts, "module_type");
    frame.nodes = nodes_at(facts, "nodes");
  }

  void add_metrics(Json metrics, bool of_backward) {
    const size_t frame = frame_index();
    double duration = std::max(number_at(metrics, "end_time_us") - number_at(metrics, "start_time_us"), 0.0);
    if (duration == 0) {  // older logs have seconds
      const std::string_view key = of_backward ? "inductor_compile_time_s" : "entire_frame_compile_time_s";
      duration = std::max(number_at(metrics, key) * 1e6, 0.0);
    }
    const std::string_view failure = text_at(metrics, "fail_type");
    const std::string error =
        failure.empty() ? "" : fmt::format("{}: {}", failure, trimmed(text_at(metrics, "fail_reason")));
    const std::vector<size_t>& graphs = pending_frames_[frame].graphs;
    if (!of_backward) {
      all_.frames[frame].duration = duration;
      all_.frames[frame].error = error;
      all_.frames[frame].finished = true;
    } else {
      if (!error.empty() && (graphs.empty() || pending_[graphs.back()].is_closed)) begin_graph(frame, count_);
      if (graphs.empty() || (error.empty() && all_.frames[frame].started && !pending_[graphs.back()].is_lazy)) return;
      all_.graphs[graphs.back()].duration = duration;
      all_.graphs[graphs.back()].error = error;
      pending_[graphs.back()].is_lazy = true;
    }
    for (const size_t graph : graphs) pending_[graph].is_closed = true;
  }

  size_t begin_graph(size_t frame, size_t order) {
    pending_frames_[frame].graphs.push_back(all_.graphs.size());
    all_.graphs.push_back({.frame = frame});
    pending_.emplace_back().order = order;
    pending_.back().is_lazy = all_.frames[frame].finished;
    return all_.graphs.size() - 1;
  }

  // Code can come without a post-grad graph before it, as from a cache hit of an older torch.
  size_t open_graph() {
    const size_t frame = frame_index();
    const std::vector<size_t>& graphs = pending_frames_[frame].graphs;
    return graphs.empty() || pending_[graphs.back()].is_closed ? begin_graph(frame, count_) : graphs.back();
  }

  void add_to_graph(const std::string& name, Json body, std::string& payload) {
    if (name == "inductor_output_code") open_graph();
    if (name == "inductor_post_grad_graph" || name == "after_post_grad_graph") {
      const size_t graph = begin_graph(frame_index(), count_);
      all_.graphs[graph].post_grad = payload;
      return add_event("artifact", name, pending_[graph], "post_grad_graph.py", payload);
    }
    const int lowering = name == "respool_lowering" ? lowerings_++ : -1;
    const auto frame = frames_.find(process_ + " " + (id_.empty() ? thread_ : id_));
    if (frame == frames_.end() || pending_frames_[frame->second].graphs.empty()) return;
    const std::vector<size_t>& graphs = pending_frames_[frame->second].graphs;
    if (name == "aotautograd_cache_hit") {
      for (const size_t graph : graphs) all_.graphs[graph].cache = "hit";
    }
    CompiledGraph& graph = all_.graphs[graphs.back()];
    PendingGraph& pending = pending_[graphs.back()];
    if (pending.is_closed) return;
    if (name == "inductor_output_code") {
      // Autotuning compiles graphs of its own under the same id, all before the real one.
      graph.source = payload;
      pending.code_path = text_at(body, "filename");
      add_event("artifact", name, pending, "inductor_output.py", payload);
    } else if (lowering >= 0) {
      pending.lowerings[std::string(text_at(body, "file"))] = {lowering, {std::move(payload), body["saved"].is_bool()}};
    } else if (name == "inductor_provenance_tracking_node_mappings") {
      pending.node_mappings = std::move(payload);
    } else if (constexpr std::string_view kCache = "fx_graph_cache_"; name.starts_with(kCache)) {
      graph.cache = name.substr(kCache.size());
      pending.is_closed = true;
      all_.events.push_back(event_now("cache", graph.cache, static_cast<int>(graph.frame)));
      simdjson::dom::parser parser;
      if (std::string_view reason; !parser.parse(payload)["cache_bypass_reason"].get(reason)) {
        graph.notes.push_back(fmt::format("It bypasses the cache: {}", reason));
      }
    }
  }

  CompileEvent event_now(std::string_view kind, std::string_view name, int frame) {
    return {std::string(kind), std::string(name), thread_, frame, static_cast<int>(open_stages().size()), now_};
  }

  // A later file of the same name, as from Dynamo's second attempt, takes the place of the earlier one.
  void add_event(std::string_view kind, std::string_view name, Pending& owner, std::string file,
                 const std::string& text) {
    const auto found = std::ranges::find_if(owner.files, [&](size_t other) { return all_.files[other].path == file; });
    if (found != owner.files.end()) {
      all_.files[*found].text = text;
      return;
    }
    const size_t index = all_.files.size();
    owner.files.push_back(index);
    all_.files.push_back({std::move(file), text});
    if (!open_stages().empty()) all_.events[open_stages().back().event].files.push_back(index);
    CompileEvent event = event_now(kind, name, static_cast<int>(frame_index()));
    event.files = {index};
    all_.events.push_back(std::move(event));
  }

  // A log from TORCH_TRACE names no threads, but a compile stays on one.
  std::vector<Stage>& open_stages() { return stages_[process_ + " " + thread_ + " " + id_]; }

  void add_stage(const std::string& payload) {
    simdjson::dom::parser& parser = stage_parser_;
    Json event;
    if (parser.parse(payload).get(event)) return;  // Python's JSON can hold NaN
    const std::string_view name = text_at(event, "name");
    const std::string_view phase = text_at(event, "ph");
    const double clock = number_at(event, "ts");
    std::vector<Stage>& stages = open_stages();
    if (phase == "B" && stages.size() < kDeepestStage) {
      // Work at run time, such as recording a CUDA graph, has its id only here.
      if (std::string_view id; id_.empty() && !event["args"]["compile_id"].get(id) && id != "None") id_ = id;
      const bool opens = name == "dynamo";
      const bool has_frame = !id_.empty() && (opens || frames_.contains(process_ + " " + id_));
      const int frame = has_frame ? static_cast<int>(frame_index(opens)) : -1;
      all_.events.push_back({"stage", std::string(name), thread_, frame, static_cast<int>(stages.size()), now_});
      stages.push_back({all_.events.size() - 1, clock});
    } else if (phase == "E") {
      const auto is_named = [&](const Stage& stage) { return all_.events[stage.event].name == name; };
      const auto found = std::find_if(stages.rbegin(), stages.rend(), is_named);
      if (found == stages.rend()) return;
      all_.events[found->event].duration = std::max(clock - found->clock, 0.0);
      stages.erase(std::next(found).base());
    }
  }

  void end_stage(std::vector<Stage>& stages) {
    CompileEvent& event = all_.events[stages.back().event];
    event.duration = now_ - event.start;
    stages.pop_back();
  }

  void finish_frame(size_t index) {
    CompiledFrame& frame = all_.frames[index];
    const PendingFrame& pending = pending_frames_[index];
    if (frame.started && !frame.finished) frame.error = "the log ends before this compile does";
    if (frame.nodes.empty()) frame.nodes = read_printed_graph(frame.dynamo_graph);
    if (pending.graphs.empty() && !frame.dynamo_graph.empty())
      pending_[begin_graph(index, pending.order)].is_lazy = false;
    frame.folder = fmt::format("graphs/{}_{}", index, as_folder_name(frame.function));
    for (const size_t file : pending.files) all_.files[file].path.insert(0, frame.folder + "/");
    std::map<std::string, int> kinds;
    for (const size_t number : pending.graphs) {
      CompiledGraph& graph = all_.graphs[number];
      const bool is_first = number == pending.graphs[0];
      if (pending_[number].is_lazy) graph.kind = "backward";
      if (!graph.source.empty()) finish_kernels(graph, frame, pending_[number]);
      if (!pending_[number].is_lazy) graph.error = frame.error;
      if (graph.source.empty() && !graph.post_grad.empty() && graph.error.empty()) {
        graph.has_unread_kernels = true;
        graph.notes.emplace_back("Its kernels are not known: the log has no generated code for it.");
      } else if (graph.has_unread_kernels) {
        graph.notes.emplace_back("Its kernels are not known: respool cannot read this form of generated code.");
      }
      if (is_first && !pending_[number].is_lazy) graph.duration = frame.duration;
      const int count = ++kinds[graph.kind];
      graph.folder = is_first
                         ? frame.folder
                         : fmt::format("{}/{}{}", frame.folder, graph.kind, count > 1 ? fmt::format("_{}", count) : "");
      for (const size_t file : pending_[number].files) all_.files[file].path.insert(0, graph.folder + "/");
    }
  }

  // Modules are named from the function's own module.
  static void finish_kernels(CompiledGraph& graph, const CompiledFrame& frame, PendingGraph& pending) {
    Provenance provenance;
    if (const auto found = pending.lowerings.find(pending.code_path); found != pending.lowerings.end()) {
      std::tie(graph.lowering, provenance) = std::move(found->second);
    }
    provenance.node_mappings = std::move(pending.node_mappings);
    try {
      join_kernels(graph, frame.nodes, provenance);
    } catch (const BadValue& bad) {
      graph.notes.push_back(fmt::format("Its provenance cannot be read: {}.", bad.problem));
    }
    for (KernelLaunch& launch : graph.launches) {
      for (GraphNode& op : launch.ops) {
        if (op.module && (*op.module + ".").starts_with(frame.owner + ".")) op.module->erase(0, frame.owner.size() + 1);
      }
    }
  }

  Compiles all_;
  std::vector<PendingFrame> pending_frames_;
  std::vector<PendingGraph> pending_;
  std::map<std::string, size_t> frames_;  // the latest of each process and id
  std::map<std::string, std::vector<Stage>> stages_;
  std::map<double, std::string> strings_;
  simdjson::dom::parser parser_;
  simdjson::dom::parser stage_parser_;
  size_t count_ = 0;
  int lowerings_ = 0;
  double origin_ = 0;

  // Of the record that is being read.
  double now_ = 0;
  std::string process_;
  std::string thread_;
  std::string id_;
};

}  // namespace

Compiles read_compile_logs(const std::vector<std::string>& paths) {
  CompileLogReader reader;
  for (const std::string& path : paths) reader.read(path);
  return reader.finish();
}

}  // namespace respool::report

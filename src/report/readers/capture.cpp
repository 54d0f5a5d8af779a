#include "report/readers/capture.h"

#include <fmt/format.h>

#include <algorithm>
#include <filesystem>

#include "base/add_once.h"
#include "base/names.h"
#include "report/analysis/aten_cost.h"
#include "report/analysis/match_runs.h"
#include "report/io/error.h"
#include "report/model/select.h"
#include "report/readers/compiled_capture.h"
#include "report/readers/torch_trace.h"

namespace respool::report {
namespace {

constexpr double kEnoughMatched = 0.99;  // of the time of the kernels that need references

std::vector<Operand> operands_at(Json note, std::string_view key) {
  std::vector<Operand> operands;
  for_each_at(note, key, [&](Json tensor) {
    Operand& operand =
        operands.emplace_back(Operand{std::string(text_at(tensor, "type")), {}, number_at(tensor, "bytes")});
    for_each_at(tensor, "sizes", [&](Json size) { operand.sizes.push_back(number_of(size, "a size")); });
  });
  return operands;
}

// A profile sees only the outermost op, and not the matmuls that it calls.
bool holds_matmuls(std::string_view op, const std::vector<Operand>& inputs) {
  const auto is_empty = [](const Operand& tensor) { return std::ranges::count(tensor.sizes, 0) > 0; };
  return op.starts_with("aten::") && inputs.size() > 1 && std::ranges::none_of(inputs, is_empty) &&
         (suggests_flops(op) ||
          is_one_of(op, {"aten::einsum", "aten::tensordot", "aten::bilinear", "aten::lstm", "aten::lstm_cell",
                         "aten::gru", "aten::gru_cell", "aten::_transformer_encoder_layer_fwd"}));
}

PlanMark plan_mark_of(Json note) {
  PlanMark mark{static_cast<int>(number_at(note, "plan", -1)), static_cast<int>(number_at(note, "step"))};
  for_each_at(note, "slots", [&](Json json) {
    PlanMark::ScheduledStep& slot =
        mark.slots.emplace_back(PlanMark::ScheduledStep{static_cast<int>(number_at(json, "stream"))});
    for_each_at(json, "waits", [&](Json step) { slot.waits.push_back(static_cast<int>(number_of(step, "a step"))); });
  });
  return mark;
}

// Between two calls the state is put back, which is no part of either.
void drop_gaps_between_calls(Section& section, const std::vector<size_t>& firsts) {
  std::vector<Event>& events = section.events;
  for (size_t call = 0; call < firsts.size(); ++call) {
    Event* earliest = nullptr;
    for (size_t i = firsts[call]; i < (call + 1 < firsts.size() ? firsts[call + 1] : events.size()); ++i) {
      if (events[i].kind == Event::Kind::Device && (!earliest || events[i].start < earliest->start))
        earliest = &events[i];
    }
    if (earliest) earliest->gap = earliest->stall;
  }
}

class Assembler {
 public:
  explicit Assembler(std::filesystem::path folder) : folder_(std::move(folder)) {}

  Report run(Json capture) {
    report_.title = text_at(capture, "title");
    report_.device = text_at(capture, "device");
    expects_kernels_ = text_at(capture, "device_type") == "cuda";
    bandwidth_ = number_at(capture, "bytes_per_us");
    for_each_at(capture, "matmul_rates",
                [&](Json rate) { rates_[std::string(text_at(rate, "type"))] = number_at(rate, "flops_per_us"); });
    for_each_at(capture, "scopes", [&](Json scope) { add_scope(scope); });
    for_each_at(capture, "warnings", [&](Json text) { report_.warnings.emplace_back(text_of(text, "a warning")); });
    for_each_at(capture, "fallbacks", [&](Json fallback) {
      const auto text = [&](std::string_view key) { return std::string(text_at(fallback, key)); };
      report_.fallbacks.push_back({text("module"), text("reason"), text("where")});
    });
    for_each_at(capture, "sections", [&](Json section) { add_section(section); });
    for (Section& section : report_.sections) section.rank = static_cast<int32_t>(number_at(capture, "rank", -1));
    limit_depth(report_, static_cast<int>(number_at(capture, "depth", Scopes::kDeepest)));
    return std::move(report_);
  }

 private:
  void add_scope(Json scope) {
    const ScopeId parent = scopes_.at(static_cast<size_t>(number_at(scope, "parent")));
    const std::string_view name = text_at(scope, "name");
    const bool is_module = text_at(scope, "kind") == "module";
    scopes_.push_back(is_module ? report_.scopes.add_with_containers(parent, name)
                                : report_.scopes.add_below(parent, name));
  }

  void add_work(Event& event, Json note) {
    const std::vector<Operand> inputs = operands_at(note, "inputs");
    const std::vector<Operand> results = operands_at(note, "results");
    event.shapes = report_.names(shapes_text(inputs));
    event.bytes = number_at(note, "bytes", aten_bytes(*event.name, inputs, results));
    event.flops = number_at(
        note, "flops", aten_flops(*event.name, inputs, results.empty() ? std::vector<double>() : results[0].sizes));
    if (event.flops == 0 && holds_matmuls(*event.name, inputs)) event.unknown_flops = UnknownFlops::Formula;
    if (bandwidth_ > 0) event.memory_floor = event.bytes / bandwidth_;
    // Under autocast, only the result has the type that the op computed in.
    const auto rate = results.empty() ? rates_.end() : rates_.find(results[0].type);
    if (rate != rates_.end() && rate->second > 0) event.compute_floor = event.flops / rate->second;
  }

  TorchTrace::Note read_note(Json note, bool in_replay) {
    using Role = TorchTrace::Note::Role;
    const std::string_view kind = text_at(note, "kind");
    Event event{.fallback = in_replay && kind == "op",
                .name = report_.names(text_at(note, "name")),
                .where = report_.names(text_at(note, "where")),
                .code = report_.names(text_at(note, "code"))};
    add_work(event, note);
    std::vector<ScopeId> scopes;
    for_each_at(note, "scopes",
                [&](Json scope) { add_once(scopes, scopes_.at(static_cast<size_t>(number_of(scope, "a scope")))); });
    event.scope = scopes.at(0);
    for (const ScopeId scope : scopes) event.scope = report_.scopes.common_ancestor(event.scope, scope);
    if (scopes.size() > 1) {
      event.sharers = static_cast<int32_t>(report_.sharers.size());
      report_.sharers.push_back(std::move(scopes));
    }
    return {kind == "scope" ? Role::Module : kind == "wait" ? Role::Wait : Role::Op, event};
  }

  MarkedSection read_section(Json json, const std::string& name) {
    MarkedSection marked;
    std::vector<TorchTrace::Note> notes;
    for_each_at(json, "notes", [&](Json note) {
      notes.push_back(read_note(note, name == "replay"));
      notes.back().event.mark = static_cast<int32_t>(marked.marks.size());
      marked.marks.push_back(plan_mark_of(note));
    });
    TorchTrace trace(report_, std::move(notes));
    InputFile source{(folder_ / text_at(json, "trace")).string()};
    JsonStream stream(source);
    stream.members([&](const std::string& key) {
      key == "traceEvents" ? stream.elements([&](Json event) { trace.add(event); }) : stream.skip();
    });

    Section& section = marked.section = trace.finish(name);
    section.calls = static_cast<int64_t>(number_at(json, "calls", 1));
    section.elapsed = number_at(json, "elapsed_us");
    section.profiled = number_at(json, "profiled_us");
    section.dropped += std::max<int64_t>(std::ssize(marked.marks) - trace.marks_seen(), 0);
    drop_unknown_scopes(section, json);
    drop_gaps_between_calls(section, trace.outermost_marks());
    if (expects_kernels_ && !trace.has_kernels()) {
      add_once(report_.warnings, std::string("torch's profiler saw no kernel, so the times are the host's. Nsight and "
                                             "other users of CUPTI cause this."));
    }
    return marked;
  }

  void add_section(Json json) {
    const std::string name(text_at(json, "name"));
    MarkedSection marked = read_section(json, name);
    if (Json reference; !json["ops"].get(reference)) {
      Section ops = read_section(reference, name).section;
      const double matched = attribute_eager_kernels(marked.section, ops);
      if (matched < kEnoughMatched) show_marked_call(marked.section, std::move(ops), matched);
    }
    if (Json reference; !json["steps"].get(reference)) {
      MarkedSection steps = read_section(reference, name);
      const double matched = attribute_graph_kernels(report_, marked, steps);
      if (matched < kEnoughMatched) stand_in(marked.section, std::move(steps.section), matched);
    }
    if (Json reference; !json["ungraphed"].get(reference)) {
      attribute_captured_kernels(marked.section, json, read_section(reference, name).section, reference);
    }
    report_.sections.push_back(std::move(marked.section));
  }

  void show_marked_call(Section& eager, Section ops, double matched) {
    ops.elapsed = eager.elapsed;
    ops.dropped += eager.dropped;
    const bool has_kernels =
        std::ranges::any_of(eager.events, [](const Event& event) { return !event.kernel.empty(); });
    eager = std::move(ops);
    if (!has_kernels) return;
    report_.warnings.push_back(fmt::format(
        "Only {:.1f}% of the eager calls' time could be matched with the ops of another call, so the eager section "
        "shows that call alone. Marking its ops has lengthened its gaps.",
        100 * matched));
  }

  // The gaps between steps that were launched one by one say nothing about their graph.
  void stand_in(Section& replay, Section steps, double matched) {
    steps.elapsed = replay.elapsed;
    steps.profiled = 0;
    for (Event& event : steps.events) event.gap = event.stall;
    if (std::ranges::count(steps.events, Event::Kind::Upload, &Event::kind) == 0) lay_end_to_end(steps);
    replay = std::move(steps);
    report_.warnings.push_back(fmt::format(
        "Only {:.1f}% of the CUDA graphs' time could be matched with their steps, so the replay shows the steps, timed "
        "one by one and without gaps. Its elapsed time is the graphs'.",
        100 * matched));
  }

  std::filesystem::path folder_;
  Report report_;
  std::vector<ScopeId> scopes_ = {kRoot};  // by the engine's number
  bool expects_kernels_ = false;
  double bandwidth_ = 0;
  std::map<std::string, double> rates_;
};

}  // namespace

Report assemble(const std::string& path) {
  simdjson::dom::parser parser;
  Json capture;
  if (const auto error = parser.load(path).get(capture))
    throw Error(fmt::format("{}: {}", path, simdjson::error_message(error)));
  try {
    return Assembler(std::filesystem::path(path).parent_path()).run(capture);
  } catch (const BadValue& bad) {
    throw Error(fmt::format("{}: {}", path, bad.problem));
  }
}

}  // namespace respool::report

// TorchTrace: giving each kernel its op and its module.

#include "report/readers/torch_trace.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <set>
#include <utility>

#include "report/analysis/aten_cost.h"
#include "report/model/gaps.h"

namespace respool::report {

void TorchTrace::nest_spans() {
  using Role = Note::Role;
  std::stable_sort(spans_.begin(), spans_.end(), [](const Span& a, const Span& b) {
    return std::tie(a.thread, a.start, b.end) < std::tie(b.thread, b.start, a.end);
  });
  std::vector<const Span*> open;
  int32_t index = 0;
  for (Span& span : spans_) {
    while (!open.empty() && (open.back()->thread != span.thread || open.back()->end <= span.start)) open.pop_back();
    if (!open.empty())
      std::tie(span.scope, span.op, span.where) = std::tie(open.back()->scope, open.back()->op, open.back()->where);
    const Note& note = *span.note;
    const std::string_view name = *note.event.name;
    if (note.event.scope != kNoScope) {
      if (span.scope == kNoScope) outermost_.emplace_back(span.start, span.end);
      span.scope = note.event.scope;
      span.op = note.role == Role::Op ? index : -1;
    } else if (note.role == Role::Op) {
      if (span.op < 0 || !(*spans_[span.op].note->event.name).starts_with("aten::")) span.op = index;
    } else if (note.role == Role::Function) {
      span.where = note.event.name;
    } else if (note.role == Role::Module || (note.role == Role::Annotation && name != "eager" && name != "trace" &&
                                             !name.starts_with("ProfilerStep#"))) {
      span.scope = report_.scopes.add_below(std::max(span.scope, kRoot), name);
    }
    open.push_back(&span);
    ++index;
  }
}

// An op without a formula, such as einsum, has the FLOPs of the ops that it calls.
void TorchTrace::count_flops() {
  struct Open {
    const Span* span;
    bool has_parts;
  };
  std::vector<Open> open;  // the enclosing ops that have FLOPs
  const auto close = [&] {
    const auto [span, has_parts] = open.back();
    const UnknownFlops unknown = span->note->event.unknown_flops;
    if (!has_parts && unknown != UnknownFlops::No) flops_[span->op].unknown = unknown;
    open.pop_back();
  };
  for (const Span& span : spans_) {
    const Event& event = span.note->event;
    if (event.flops == 0 && event.unknown_flops == UnknownFlops::No) continue;
    while (!open.empty() && (open.back().span->op != span.op || open.back().span->end <= span.start)) close();
    if (!open.empty() && open.back().span->note->event.flops > 0) continue;
    if (!open.empty()) open.back().has_parts = true;
    flops_[span.op].count += event.flops;
    open.push_back({&span, false});
  }
  while (!open.empty()) close();
}

Event TorchTrace::event_in(const Span& span) const {
  Event event = span.op >= 0 ? spans_[span.op].note->event : Event{};
  if (const auto found = flops_.find(span.op); found != flops_.end()) {
    event.unknown_flops = found->second.unknown;
    event.flops = event.unknown_flops == UnknownFlops::No ? found->second.count : 0;
  }
  event.scope = span.scope;
  if (event.where.empty()) event.where = span.where;
  return event;
}

// What runs between a profile's calls is not the model's.
bool TorchTrace::is_marked(double time) const {
  const auto later = std::ranges::upper_bound(outermost_, time, {}, &std::pair<double, double>::first);
  return marks_.empty() || (later != outermost_.begin() && time <= later[-1].second);
}

void TorchTrace::issue_cpu_ops(Issued& issued) {
  const Span* last = nullptr;
  double waited = 0;  // for the weights of the next op
  int32_t index = 0;
  for (const Span& span : spans_) {
    const bool is_inside = last && last->thread == span.thread && span.start < last->end;
    if (span.note->role == Note::Role::Wait && !is_inside) waited += span.end - span.start;
    if (span.note->role == Note::Role::Wait && is_inside) {
      Event& op = issued.back().second;
      const double wait = std::min(span.end - span.start, op.duration);
      op.stall += wait;
      op.start += wait;
      op.duration -= wait;
    }
    if (span.op != index++) continue;
    if (marks_.empty() && !only_views_ && does_no_work(*span.note->event.name)) continue;
    // An op of another library gives way to those of ATen that do its work.
    if (is_inside) issued.pop_back();
    Event event = event_in(span);
    event.stream = span.thread;
    event.start = span.start;
    event.duration = span.end - span.start;
    event.stall = std::exchange(waited, 0);
    issued.emplace_back(span.start, event);
    last = &span;
  }
}

// What an op that gave way does by itself, as a compiled region does in its generated kernels, is in no event.
void TorchTrace::measure_callers(const Issued& issued) {
  for (const auto& entry : issued) op_time_ += entry.second.duration;
  const Span* outer = nullptr;
  double longest = 0;
  for (const Span& span : spans_) {
    const Name name = span.note->event.name;
    if (span.note->role != Note::Role::Op || does_no_work(*name)) continue;
    if (!outer || outer->thread != span.thread || outer->end <= span.start) {
      outer = &span;
      outer_time_ += span.end - span.start;
    } else if (span.op != outer->op && outer->end - outer->start > longest) {
      longest = outer->end - outer->start;
      longest_caller_ = outer->note->event.name;
    }
  }
}

// Returns the number of launches whose kernels are missing.
int64_t TorchTrace::issue_kernels(Issued& issued) {
  using Role = Note::Role;
  std::unordered_map<int64_t, const Span*> calls;
  std::unordered_map<int64_t, const Span*> ops;
  for (const Kernel& kernel : kernels_) {
    if (kernel.correlation >= 0) calls[kernel.correlation];
    if (kernel.external > 0) ops[kernel.external];
  }
  int64_t dropped = 0;
  for (const Span& span : spans_) {
    const bool is_call = span.note->role >= Role::Launch;
    auto& table = is_call ? calls : ops;
    const auto found = table.find(span.id);
    if (found != table.end()) found->second = &span;
    dropped += found == table.end() && is_call && span.note->role != Role::OtherCall && is_marked(span.start);
  }
  std::set<std::pair<int32_t, int32_t>> compute_streams;
  for (const Kernel& kernel : kernels_) {
    if (!kernel.is_copy) compute_streams.emplace(kernel.device, kernel.stream);
  }

  std::vector<int32_t> op_of;  // by event
  std::unordered_map<int32_t, Amount> op_kernels;
  // The trace leaves out most calls of the driver, such as the launch of a graph. Their ids give their order.
  if (!marks_.empty()) std::ranges::stable_sort(kernels_, {}, &Kernel::correlation);
  double last_issue = -std::numeric_limits<double>::infinity();
  for (const Kernel& kernel : kernels_) {
    const Span* call = kernel.correlation >= 0 ? calls[kernel.correlation] : nullptr;
    const Span* op = kernel.external > 0 ? ops[kernel.external] : nullptr;
    // The id is exact, whereas the clocks of ops and of launches can be microseconds apart.
    const Span* owner = op && (!call || !marks_.empty() || op->op != call->op) ? op : call;
    const double issue_time = call ? call->start : op ? std::clamp(last_issue, op->start, op->end) : kernel.start;
    if (!op && !is_marked(issue_time)) continue;
    if (owner) last_issue = issue_time;
    const bool is_in_graph = call && call->note->role == Role::GraphLaunch;
    graph_kernels_ += is_in_graph;
    if (!owner) unlaunched_ = {unlaunched_.count + 1, unlaunched_.time + kernel.duration};

    Event event = owner ? event_in(*owner) : Event{};
    const bool is_upload =
        kernel.is_inbound && !compute_streams.empty() && !compute_streams.contains({kernel.device, kernel.stream});
    if (is_upload) event = {.kind = Event::Kind::Upload, .scope = report_.scopes.add(kRoot, "(uploads)")};
    op_of.push_back(owner && !is_upload ? owner->op : -1);
    Amount& of_op = op_kernels[op_of.back()];
    of_op = {of_op.count + 1, of_op.time + kernel.duration};
    if (marks_.empty() && owner && !kernel.is_copy && event.flops == 0 && event.unknown_flops == UnknownFlops::No &&
        (is_in_graph || (owner->op < 0 && suggests_flops(*kernel.name)))) {
      event.unknown_flops = UnknownFlops::Op;
    }
    if (op_of.back() < 0) event.bytes = kernel.bytes;
    if (event.name.empty()) event.name = kernel.name;
    event.kernel = kernel.name;
    event.grid = kernel.grid;
    event.launch = kernel.launch;
    event.device = kernel.device;
    event.stream = kernel.stream;
    event.start = kernel.start;
    event.duration = kernel.duration;
    issued.emplace_back(issue_time, event);
  }
  // An op's work is spread over its kernels by their times. Older traces round those to whole microseconds, often to 0.
  for (size_t i = 0; i < op_of.size(); ++i) {
    Event& event = issued[i].second;
    if (op_of[i] < 0) continue;
    const Amount& all = op_kernels[op_of[i]];
    const double share = all.time > 0 ? event.duration / all.time : 1.0 / static_cast<double>(all.count);
    for (double* work : {&event.flops, &event.bytes, &event.compute_floor, &event.memory_floor}) *work *= share;
  }
  return dropped;
}

void TorchTrace::issue_annotations(Issued& issued) {
  for (const Span& span : spans_) {
    if (span.note->role != Note::Role::Annotation) continue;
    const Name label = span.note->event.name;
    const double before = -std::numeric_limits<double>::infinity();
    issued.emplace_back(span.start, Event{.kind = Event::Kind::Signpost, .name = label, .start = before});
    // A collective of Gloo has no op and no kernel, only this range on a thread of its own.
    if ((*label).starts_with("gloo:")) {
      issued.emplace_back(
          span.start,
          Event{.kind = Event::Kind::Host, .stream = span.thread, .name = label, .duration = span.end - span.start});
    }
    issued.emplace_back(
        span.end,
        Event{.kind = Event::Kind::Signpost, .name = report_.names(fmt::format("{}_end", *label)), .start = before});
  }
}

Section TorchTrace::finish(std::string name) {
  nest_spans();
  if (marks_.empty()) count_flops();
  Section section{std::move(name)};
  Issued issued;
  if (has_kernels() || (launches_ > 0 && !marks_.empty())) {
    issued.reserve(kernels_.size());
    section.dropped = issue_kernels(issued);
  } else {
    only_views_ = std::ranges::all_of(spans_, [](const Span& span) {
      return span.note->role != Note::Role::Op || does_no_work(*span.note->event.name);
    });
    issue_cpu_ops(issued);
    if (marks_.empty()) measure_callers(issued);
  }
  issue_annotations(issued);
  spans_.clear();

  std::vector<uint32_t> order(issued.size());
  for (uint32_t i = 0; i < order.size(); ++i) order[i] = i;
  std::stable_sort(order.begin(), order.end(), [&](uint32_t a, uint32_t b) {
    return std::tie(issued[a].first, issued[a].second.start) < std::tie(issued[b].first, issued[b].second.start);
  });
  double origin = std::numeric_limits<double>::infinity();
  for (const auto& entry : issued) {
    if (entry.second.on_device()) origin = std::min(origin, entry.second.start);
  }
  section.events.reserve(issued.size());
  double clock = 0;
  for (const uint32_t i : order) {
    while (outermost_marks_.size() < outermost_.size() &&
           outermost_[outermost_marks_.size()].first <= issued[i].first) {
      outermost_marks_.push_back(section.events.size());
    }
    Event& event = section.events.emplace_back(issued[i].second);
    event.id = static_cast<int32_t>(section.events.size());
    event.start = event.on_device() ? event.start - origin : clock;
    if (event.on_device()) clock = event.start + event.duration;
  }
  find_gaps(section);
  if (impossible_ > 0) {
    report_.warnings.push_back(fmt::format(
        "{} events have an impossible duration (negative, or over an hour), which counts as 0.", impossible_));
  }
  return section;
}

}  // namespace respool::report

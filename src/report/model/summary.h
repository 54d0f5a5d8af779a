#pragma once

#include "report/model/trace.h"

// A section's figures. All of them are for one call: the mean, where a section covers several.
namespace respool::report {

struct Totals {
  double ops = 0;
  double time = 0;
  double gap = 0;
  double stall = 0;
  double flops = 0;
  double bytes = 0;
  double compute_floor = 0;
  double compute_time = 0;  // of the ops that have a compute floor
  double memory_floor = 0;
  double memory_time = 0;
  double uncounted_ops = 0;  // whose FLOPs are not known

  void add(const Event& event, double weight);
  void add(const Totals& other);
  // 0 if those of any op are not known: a part must not pass for the sum.
  double known_flops() const { return uncounted_ops > 0 ? 0 : flops; }
  // Of the device's matmul rate and of its bandwidth, from 0 to 1. 0 where it is not known.
  double compute_share() const { return compute_time > 0 ? compute_floor / compute_time : 0; }
  double memory_share() const { return memory_time > 0 ? memory_floor / memory_time : 0; }
};

struct ModuleRow {
  Totals total;       // with its children
  double self = 0;    // time
  double shared = 0;  // the time of fused kernels that it takes part in, and that are counted in an ancestor
  size_t work = 0;    // a hash of the shapes of its matmuls and convolutions
  Name where;         // the line of its longest op

  bool is_used() const { return total.ops > 0 || shared > 0; }
};

// Events that agree in module, op, kernel, shapes and line.
struct OperatorRow {
  const Event* sample;
  Totals total;
};

struct Summary {
  Summary(const Report& report, const Section& section);

  const Section* section;
  Totals total;
  double unattributed = 0;
  double host = 0;
  double uploads = 0;
  double fallback = 0;
  std::vector<ModuleRow> modules;      // by scope
  std::vector<OperatorRow> operators;  // the longest first
};

std::vector<Summary> summarise(const Report& report);

// The scopes that any of the sections uses, each followed by its children.
std::vector<ScopeId> tree_order(const Scopes& scopes, const std::vector<const Summary*>& summaries);

// One row for each path, in the order of the tree.
std::vector<std::pair<std::string_view, ModuleRow>> rows_by_path(const Scopes& scopes, const Summary& summary);

enum class Grouping : uint8_t { Op, Memory, Category };

// The longest first.
std::vector<std::pair<std::string, Totals>> group(const Summary& summary, Grouping grouping);

// An event's module as people read it, with those that share it.
std::string module_text(const Report& report, const Event& event);

}  // namespace respool::report

#include "report/analysis/layers.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace respool::report {
namespace {

constexpr double kSlowLayer = 1.5;     // times the median of its siblings
constexpr double kLeastExcess = 0.02;  // of the device's time
constexpr double kHostNoise = 150;     // microseconds that cold caches can add to a layer on a CPU
constexpr size_t kLeastLayers = 3;
constexpr size_t kLeastSamples = 2;

struct Layer {
  ScopeId scope;
  std::vector<double> durations;  // of the events in it and below it
  size_t visits = 0;              // runs of those, between which a sibling has run
};

struct LayerList {
  std::vector<Layer> layers;
  ScopeId last_visited = kNoScope;
};

std::vector<LayerList> layer_lists(const Scopes& scopes, const Summary& summary) {
  struct Place {
    int list = -1;
    size_t layer = 0;
  };
  std::vector<LayerList> lists;
  std::vector<Place> places(scopes.size());
  std::map<std::pair<ScopeId, std::string_view>, int> by_stem;
  for (ScopeId scope = kRoot + 1; scope < scopes.size(); ++scope) {
    const std::string_view stem = stem_of(scopes, scope);
    if (stem == scopes.short_name(scope) || summary.modules[scope].total.ops <= 0) continue;
    const auto [entry, is_new] = by_stem.try_emplace({scopes[scope].parent, stem}, lists.size());
    if (is_new) lists.emplace_back();
    places[scope] = {entry->second, lists[entry->second].layers.size()};
    lists[entry->second].layers.push_back({scope});
  }
  for (const Event& event : summary.section->events) {
    for (ScopeId scope = event.on_device() ? event.scope : kNoScope; scope > kRoot; scope = scopes[scope].parent) {
      if (places[scope].list < 0) continue;
      LayerList& list = lists[places[scope].list];
      Layer& layer = list.layers[places[scope].layer];
      layer.durations.push_back(event.duration);
      layer.visits += list.last_visited != scope;
      list.last_visited = scope;
    }
  }
  return lists;
}

// The value below which `share` of the others lie.
double quantile(std::vector<double> values, double share) {
  const auto nth = values.begin() + static_cast<std::ptrdiff_t>(share * static_cast<double>(values.size() - 1));
  std::nth_element(values.begin(), nth, values.end());
  return *nth;
}

// Each call has the same ops, so its events are an equal part of them all.
std::vector<double> samples_of(const Layer& layer, size_t count) {
  std::vector<double> samples(count);
  for (size_t i = 0; i < layer.durations.size(); ++i) samples[i * count / layer.durations.size()] += layer.durations[i];
  return samples;
}

bool are_mostly_alike(const LayerList& list, const Summary& summary) {
  std::vector<const ModuleRow*> rows;
  for (const Layer& layer : list.layers) rows.push_back(&summary.modules[layer.scope]);
  std::ranges::stable_sort(rows, {}, [](const ModuleRow* row) { return row->total.time; });
  const ModuleRow& middle = *rows[(rows.size() - 1) / 2];
  const auto alike = std::ranges::count_if(rows, [&](const ModuleRow* row) {
    return row->work == middle.work && std::abs(row->total.ops - middle.total.ops) < 1.5;
  });
  return alike * 2 > std::ssize(rows);
}

// 0 if a layer has not run in each.
size_t sample_count(const LayerList& list, const Section& section) {
  const size_t visits = std::ranges::min_element(list.layers, {}, &Layer::visits)->visits;
  const auto count = section.calls > 1 ? static_cast<size_t>(section.calls) : visits;
  return count <= visits ? count : 0;
}

// The excess is for one call of the section.
std::optional<SlowLayer> slowest_of(const LayerList& list, const Summary& summary, double least_excess) {
  const size_t count = list.layers.size() < kLeastLayers ? 0 : sample_count(list, *summary.section);
  if (count < kLeastSamples || !are_mostly_alike(list, summary)) return std::nullopt;
  std::vector<std::vector<double>> samples;  // by layer
  std::vector<double> medians;
  for (const Layer& layer : list.layers)
    medians.push_back(quantile(samples.emplace_back(samples_of(layer, count)), 0.5));
  const double usual = quantile(medians, 0.5);

  // A layer is judged by its fast samples: with up to four, by the fastest.
  std::vector<double> fast;
  fast.reserve(samples.size());
  for (const std::vector<double>& own : samples) fast.push_back(quantile(own, 0.25));
  const size_t worst = std::ranges::max_element(fast) - fast.begin();
  const double samples_per_call = static_cast<double>(count) / static_cast<double>(summary.section->calls);
  if (usual <= 0 || fast[worst] < kSlowLayer * usual || (fast[worst] - usual) * samples_per_call < least_excess) {
    return std::nullopt;
  }
  return SlowLayer{list.layers[worst].scope, medians[worst], usual, list.layers.size(), count};
}

}  // namespace

std::string_view stem_of(const Scopes& scopes, ScopeId scope) {
  const std::string_view name = scopes.short_name(scope);
  return name.substr(0, name.find_last_not_of("0123456789") + 1);
}

std::vector<SlowLayer> slow_layers(const Report& report, const Summary& summary) {
  const double least_excess =
      std::max(kLeastExcess * summary.total.time, report.device.starts_with("CPU") ? kHostNoise : 0);
  std::vector<SlowLayer> slow;
  for (const LayerList& list : layer_lists(report.scopes, summary)) {
    if (const std::optional<SlowLayer> layer = slowest_of(list, summary, least_excess)) slow.push_back(*layer);
  }
  std::ranges::stable_sort(slow, std::greater(), [](const SlowLayer& layer) { return layer.time - layer.usual_time; });
  return slow;
}

}  // namespace respool::report

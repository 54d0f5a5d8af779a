#include "report/readers/saved_report.h"

#include <fmt/format.h>

#include <algorithm>

namespace respool::report {
namespace {

double amount_of(double number, std::string_view what) {
  if (number < 0) throw BadValue{fmt::format("{} cannot be negative, and is {}", what, number)};
  return number;
}

}  // namespace

bool SavedReport::read_member(const std::string& key, JsonStream& json) {
  if (key == "format_version") {
    json.value([&](Json value) {
      const double version = number_of(value, key);
      if (version == kFormatVersion) return;
      throw BadValue{
          fmt::format("the report has format version {}, and this respool reads version {}", version, kFormatVersion)};
    });
    has_version_ = true;
  } else if (key == "title" || key == "device") {
    json.value([&](Json value) {
      if (value.is_string()) (key == "title" ? report_.title : report_.device) = text_of(value, key);
    });
  } else if (key == "warnings") {
    json.elements([&](Json value) { report_.warnings.emplace_back(text_of(value, "a warning")); });
  } else if (key == "fallbacks") {
    json.elements([&](Json value) {
      const auto text = [&](std::string_view name) { return std::string(text_at(value, name)); };
      report_.fallbacks.push_back({text("module"), text("reason"), text("where")});
    });
  } else if (key == "scopes") {
    json.elements([&](Json value) {
      const int32_t parent =
          whole_number_of(number_at(value, "parent", -1), "parent", -1, static_cast<int32_t>(scopes_.size()) - 1);
      scopes_.push_back(report_.scopes.add(parent < 0 ? kRoot : scopes_[parent], text_at(value, "path")));
    });
  } else if (key == "sections") {
    json.members([&](const std::string& name) { sections_.push_back(read_section(name, json)); });
  } else {
    return false;
  }
  return true;
}

Section SavedReport::read_section(const std::string& name, JsonStream& json) {
  Section section{name};
  bool has_events = false;
  json.members([&](const std::string& key) {
    if (key == "events") {
      has_events = true;
      json.elements([&](Json value) { section.events.push_back(read_event(value)); });
    } else if (key == "calls") {
      json.value([&](Json value) { section.calls = whole_number_of(number_of(value, key), key, 1); });
    } else if (key == "rank") {
      json.value([&](Json value) { section.rank = whole_number_of(number_of(value, key), key); });
    } else if (key == "dropped_events") {
      json.value([&](Json value) { section.dropped = whole_number_of(number_of(value, key), key); });
    } else if (key == "elapsed_us" || key == "profiled_us") {
      double& time = key == "elapsed_us" ? section.elapsed : section.profiled;
      json.value([&](Json value) { time = value.is_null() ? 0 : amount_of(number_of(value, key), key); });
    } else {
      json.skip();
    }
  });
  if (!has_events) throw BadValue{fmt::format("the section {} has no \"events\"", name)};
  return section;
}

Event SavedReport::read_event(Json json) {
  const auto name = [&](std::string_view key) { return report_.names(text_at(json, key)); };
  const auto amount = [&](std::string_view key) { return amount_of(number_at(json, key), key); };
  const auto whole = [&](std::string_view key) { return whole_number_of(number_at(json, key), key); };
  const std::string_view kind = text_at(json, "kind");
  const auto known = std::find(Event::kKindNames.begin(), Event::kKindNames.end(), kind.empty() ? "device" : kind);
  if (known == Event::kKindNames.end()) throw BadValue{fmt::format("an event has the unknown kind \"{}\"", kind)};

  // A cause that a later release adds still means that they are not known.
  const auto lacking = std::ranges::find(kUnknownFlopsNames, text_at(json, "unknown_flops"));
  const auto unknown_flops = lacking == kUnknownFlopsNames.end()
                                 ? UnknownFlops::Formula
                                 : static_cast<UnknownFlops>(lacking - kUnknownFlopsNames.begin());

  std::vector<ScopeId> sharers;
  for_each_at(json, "shared_by",
              [&](Json scope) { sharers.push_back(whole_number_of(number_of(scope, "shared_by"), "shared_by")); });
  if (!sharers.empty()) sharers_.push_back(sharers);
  bool fallback = false;
  if (json["fallback"].get(fallback)) fallback = false;
  return {.kind = static_cast<Event::Kind>(known - Event::kKindNames.begin()),
          .fallback = fallback,
          .unknown_flops = unknown_flops,
          .id = whole("id"),
          .device = whole("device"),
          .stream = whole("stream"),
          .scope = whole_number_of(number_at(json, "scope", kNoScope), "scope", kNoScope),
          .sharers = sharers.empty() ? -1 : static_cast<int32_t>(sharers_.size()) - 1,
          .name = name("name"),
          .kernel = name("kernel"),
          .grid = name("grid"),
          .shapes = name("shapes"),
          .memory = name("memory"),
          .where = name("where"),
          .code = name("code"),
          .start = amount("start_us"),
          .duration = amount("duration_us"),
          .gap = amount("gap_us"),
          .stall = amount("stall_us"),
          .flops = amount("flops"),
          .bytes = amount("bytes"),
          .compute_floor = amount("compute_floor_us"),
          .memory_floor = amount("memory_floor_us")};
}

std::vector<Section> SavedReport::finish() {
  if (sections_.empty()) throw BadValue{"the report has no sections"};
  const auto translate = [&](ScopeId& scope) {
    if (scope >= std::ssize(scopes_)) {
      throw BadValue{fmt::format("an event names scope {}, and the report has {} scopes", scope, scopes_.size())};
    }
    if (scope != kNoScope) scope = scopes_[scope];
  };
  for (Section& section : sections_) {
    for (Event& event : section.events) {
      translate(event.scope);
      if (event.sharers >= 0) event.sharers += static_cast<int32_t>(report_.sharers.size());
    }
  }
  for (std::vector<ScopeId>& sharers : sharers_) {
    std::for_each(sharers.begin(), sharers.end(), translate);
    report_.sharers.push_back(std::move(sharers));
  }
  return std::move(sections_);
}

}  // namespace respool::report

#pragma once

#include "report/io/json_stream.h"
#include "report/model/trace.h"

namespace respool::report {

// Reads what `write_json` wrote, with its keys in any order. The figures are computed again from the events.
class SavedReport {
 public:
  explicit SavedReport(Report& report) : report_(report) {}

  // False, with nothing consumed, for a key that it does not know.
  bool read_member(const std::string& key, JsonStream& json);
  bool has_version() const { return has_version_; }
  // Throws BadValue.
  std::vector<Section> finish();

 private:
  Section read_section(const std::string& name, JsonStream& json);
  Event read_event(Json json);

  Report& report_;
  bool has_version_ = false;
  std::vector<ScopeId> scopes_;  // by the file's index
  std::vector<std::vector<ScopeId>> sharers_;
  std::vector<Section> sections_;
};

}  // namespace respool::report

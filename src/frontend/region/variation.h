#pragma once

#include <string>
#include <vector>

#include "frontend/region/invocation.h"
#include "frontend/script/script_run.h"

namespace respool {

// Which of a script's sizes and numbers have had more than one value in the calls that were compared with the Python.
class Variation {
 public:
  // For the recorded call, after the head of its run.
  Variation(const CallKey& key, ScriptRun& run);

  // True if the call has another value for one that has had only one so far.
  bool is_new(const FlatArguments& structure, ScriptRun& run) const;
  void add(const FlatArguments& structure, ScriptRun& run);

  // As users know them: "input_ids.shape[1]", "timestep", "self.scale".
  std::vector<std::string> names() const;

 private:
  // The numbers of one argument count as one, and so do those of the state.
  struct Group {
    std::string name;
    bool has_varied = false;
  };
  struct Value {
    int64_t first;
    size_t group;
  };

  template <typename Visitor>
  void for_each_value(const FlatArguments& structure, ScriptRun& run, const Visitor& visit) const;

  std::vector<Group> groups_;
  std::vector<Value> values_;
};

}  // namespace respool

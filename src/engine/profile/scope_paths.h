#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <vector>

namespace respool {

// Numbers the chains of modules and signposts that profiles have seen. A tape keeps these numbers, and can outlive its
// profile, so there is one table for the process. Any thread may use it.
class ScopePaths {
 public:
  struct Label {
    std::string name;
    bool is_module;
    auto operator<=>(const Label&) const = default;  // NOLINT(modernize-use-nullptr): the 0 is the compiler's
  };
  static constexpr int32_t kEmpty = -1;

  static ScopePaths& global();

  int32_t label(Label label);
  int32_t extend(int32_t path, int32_t label);
  int32_t join(int32_t front, int32_t back);

  int32_t parent_of(int32_t path) const;
  Label last_of(int32_t path) const;

 private:
  std::pair<int32_t, int32_t> parts_of(int32_t path) const;

  mutable std::mutex mutex_;
  std::vector<Label> labels_;
  std::map<Label, int32_t> label_index_;
  std::vector<std::pair<int32_t, int32_t>> paths_;  // the parent, and the last label
  std::map<std::pair<int32_t, int32_t>, int32_t> path_index_;
};

}  // namespace respool

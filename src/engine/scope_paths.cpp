#include "engine/scope_paths.h"

namespace respool {

ScopePaths& ScopePaths::global() {
  static auto* const paths = new ScopePaths;
  return *paths;
}

int32_t ScopePaths::label(Label label) {
  const auto [place, is_new] = label_index_.try_emplace(label, labels_.size());
  if (is_new) labels_.push_back(std::move(label));
  return place->second;
}

int32_t ScopePaths::extend(int32_t path, int32_t label) {
  const auto [place, is_new] = path_index_.try_emplace({path, label}, paths_.size());
  if (is_new) paths_.emplace_back(path, label);
  return place->second;
}

int32_t ScopePaths::join(int32_t front, int32_t back) {
  return back == kEmpty ? front : extend(join(front, paths_[back].first), paths_[back].second);
}

}  // namespace respool

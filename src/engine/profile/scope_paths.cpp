#include "engine/profile/scope_paths.h"

#include <pthread.h>

namespace respool {

ScopePaths& ScopePaths::global() {
  static ScopePaths* const paths = [] {
    const auto unlock = [] { global().mutex_.unlock(); };
    pthread_atfork([] { global().mutex_.lock(); }, unlock, unlock);
    return new ScopePaths;
  }();
  return *paths;
}

int32_t ScopePaths::label(Label label) {
  const std::lock_guard lock(mutex_);
  const auto [place, is_new] = label_index_.try_emplace(label, labels_.size());
  if (is_new) labels_.push_back(std::move(label));
  return place->second;
}

int32_t ScopePaths::extend(int32_t path, int32_t label) {
  const std::lock_guard lock(mutex_);
  const auto [place, is_new] = path_index_.try_emplace({path, label}, paths_.size());
  if (is_new) paths_.emplace_back(path, label);
  return place->second;
}

int32_t ScopePaths::join(int32_t front, int32_t back) {
  if (back == kEmpty) return front;
  const auto [parent, last] = parts_of(back);
  return extend(join(front, parent), last);
}

int32_t ScopePaths::parent_of(int32_t path) const { return parts_of(path).first; }

ScopePaths::Label ScopePaths::last_of(int32_t path) const {
  const std::lock_guard lock(mutex_);
  return labels_[paths_[path].second];
}

std::pair<int32_t, int32_t> ScopePaths::parts_of(int32_t path) const {
  const std::lock_guard lock(mutex_);
  return paths_[path];
}

}  // namespace respool

#include "report/model/trace.h"

namespace respool::report {
namespace {

bool lies_below(std::string_view path, std::string_view ancestor) {
  return !ancestor.empty() && path.size() > ancestor.size() && path.starts_with(ancestor) &&
         path[ancestor.size()] == '.';
}

}  // namespace

Name Names::operator()(std::string_view text) {
  if (text.empty()) return {};
  const auto found = pool_.find(text);
  return Name(&*(found != pool_.end() ? found : pool_.emplace(text).first));
}

ScopeId Scopes::add(ScopeId parent, std::string_view path) {
  if (path.empty() || path == all_[parent].path || all_[parent].depth >= kDeepest || path.size() > kLongestPath) {
    return parent;
  }
  const auto [place, is_new] = index_.try_emplace({parent, std::string(path)}, size());
  if (is_new) all_.push_back({std::string(path), parent, all_[parent].depth + 1});
  return place->second;
}

ScopeId Scopes::add_below(ScopeId parent, std::string_view name) {
  const bool is_whole = parent == kRoot || lies_below(name, all_[parent].path);
  return add(parent, is_whole ? std::string(name) : all_[parent].path + "." + std::string(name));
}

ScopeId Scopes::add_with_containers(ScopeId parent, std::string_view path) {
  ScopeId owner = parent;
  while (owner != kRoot && !lies_below(path, all_[owner].path)) owner = all_[owner].parent;
  const size_t known = owner == kRoot ? 0 : all_[owner].path.size() + 1;
  for (size_t dot = path.find('.', known); dot != std::string_view::npos; dot = path.find('.', dot + 1)) {
    parent = add(parent, path.substr(0, dot));
  }
  return add(parent, path);
}

ScopeId Scopes::common_ancestor(ScopeId a, ScopeId b) const {
  while (a != b) {
    ScopeId& later = a > b ? a : b;
    later = all_[later].parent;
  }
  return a;
}

ScopeId Scopes::ancestor_at(ScopeId scope, int depth) const {
  while (scope > kRoot && all_[scope].depth > depth) scope = all_[scope].parent;
  return scope;
}

std::string_view Scopes::short_name(ScopeId scope) const {
  const std::string_view path = all_[scope].path;
  if (scope == kRoot) return path;
  const std::string& above = all_[all_[scope].parent].path;
  return lies_below(path, above) ? path.substr(above.size() + 1) : path;
}

void lay_end_to_end(Section& section) {
  std::map<int32_t, double> clocks;
  for (Event& event : section.events) {
    double& clock = clocks[event.device];
    event.start = clock + event.gap;
    if (event.on_device()) clock = event.start + event.duration;
  }
}

}  // namespace respool::report

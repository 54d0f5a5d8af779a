#include "frontend/region/variation.h"

#include <algorithm>

namespace respool {

template <typename Visitor>
void Variation::for_each_value(const FlatArguments& structure, ScriptRun& run, const Visitor& visit) const {
  size_t index = 0;
  for (PyObject* tensor : structure.tensors) {
    for (const int64_t size : tensor_of(tensor).sizes()) visit(index++, size);
  }
  for (PyObject* number : structure.numbers) visit(index++, hash_of_number(number));
  for (const py::object& number : run.initial_variables()) visit(index++, hash_of_number(number.ptr()));
}

Variation::Variation(const CallKey& key, ScriptRun& run) {
  const FlatArguments& structure = key.structure();
  const std::vector<std::string>& labels = key.labels();
  std::vector<std::string> names;
  for (size_t i = 0; i < labels.size(); ++i) {
    if (i >= structure.tensors.size()) names.push_back(labels[i]);
    for (int64_t d = 0; i < structure.tensors.size() && d < tensor_of(structure.tensors[i]).dim(); ++d) {
      names.push_back(labels[i] + ".shape[" + std::to_string(d) + "]");
    }
  }
  const std::vector<Variable>& variables = run.script().variables;
  if (!variables.empty()) {
    const std::string others = variables.size() > 1 ? " and " + std::to_string(variables.size() - 1) + " like it" : "";
    names.insert(names.end(), variables.size(), variables[0].slot.path + others);
  }
  for_each_value(structure, run, [&](size_t index, int64_t value) {
    const auto group = static_cast<size_t>(std::ranges::find(groups_, names[index], &Group::name) - groups_.begin());
    if (group == groups_.size()) groups_.push_back({names[index]});
    values_.push_back({value, group});
  });
}

bool Variation::is_new(const FlatArguments& structure, ScriptRun& run) const {
  bool found = false;
  for_each_value(structure, run, [&](size_t index, int64_t value) {
    found |= value != values_[index].first && !groups_[values_[index].group].has_varied;
  });
  return found;
}

void Variation::add(const FlatArguments& structure, ScriptRun& run) {
  for_each_value(structure, run, [&](size_t index, int64_t value) {
    groups_[values_[index].group].has_varied |= value != values_[index].first;
  });
}

std::vector<std::string> Variation::names() const {
  std::vector<std::string> names;
  for (const Group& group : groups_) {
    if (group.has_varied) names.push_back(group.name);
  }
  return names;
}

}  // namespace respool

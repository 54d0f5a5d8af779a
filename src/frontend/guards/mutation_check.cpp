#include "frontend/guards/mutation_check.h"

#include <algorithm>

namespace respool {
namespace {

bool leads_to(const MutationCheck::Link& link, const Reading& reading, PyObject* next) {
  // These two read as the address of their dict.
  const bool is_namespace =
      link.part == StatePart::Contents && (link.kind == ObjectKind::Class || link.kind == ObjectKind::Module);
  return next == as_object(link.type) || std::ranges::count(reading.objects, next) > 0 ||
         (is_namespace && reading.words[0] == reinterpret_cast<int64_t>(next));
}

}  // namespace

std::optional<MutationCheck::State> MutationCheck::read(const std::vector<Root>& roots) const {
  if (!globals_ && std::ranges::count(roots, links_[0].object, &Root::object) == 0) return std::nullopt;
  State state;
  for (size_t i = 0; i < links_.size(); ++i) {
    const Link& link = links_[i];
    if (i > 0 && !leads_to(links_[i - 1], state.reading, link.object)) return std::nullopt;
    if (Py_TYPE(link.object) != link.type || kind_of(link.object) != link.kind) return std::nullopt;
    read_part(link.object, link.kind, link.part, link.filter, extras_, state.reading);
  }
  for (PyObject* object : state.reading.objects) {
    state.values.push_back(object && is_value(object) ? borrowed(object) : py::object());
  }
  return state;
}

bool MutationCheck::differ(const State& a, const State& b) {
  if (a.reading.words != b.reading.words || a.values.size() != b.values.size()) return true;
  for (size_t i = 0; i < a.values.size(); ++i) {
    const bool same = a.values[i] || b.values[i] ? same_value(a.values[i].ptr(), b.values[i].ptr())
                                                 : a.reading.objects[i] == b.reading.objects[i];
    if (!same) return true;
  }
  return false;
}

}  // namespace respool

#pragma once

#include <optional>
#include <vector>

#include "frontend/guards/root.h"
#include "frontend/guards/state_reader.h"

namespace respool {

// The path to an object that a recorded call changed. It shows whether a later call still changes that object, at a
// small share of the cost of a recording. No replay rests on it: it only spares recordings that would be refused.
class MutationCheck {
 public:
  struct Link {
    PyObject* object;  // not kept alive, so it is read only once the link before has led to it
    PyTypeObject* type;
    ObjectKind kind;
    StatePart part;
    NameFilter filter;
  };

  struct State {
    Reading reading;
    std::vector<py::object> values;  // for each object: the same, owned, if it is compared by value
  };

  // The first link is a root, or else `globals`.
  MutationCheck(std::vector<Link> links, py::object globals, TensorExtras extras)
      : links_(std::move(links)), globals_(std::move(globals)), extras_(extras) {}

  // The object as it is now. Nothing if the path no longer leads to it.
  std::optional<State> read(const std::vector<Root>& roots) const;

  static bool differ(const State& a, const State& b);

 private:
  std::vector<Link> links_;
  py::object globals_;
  TensorExtras extras_;
};

}  // namespace respool

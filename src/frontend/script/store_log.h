#pragma once

#include <unordered_map>

#include "frontend/guards/arguments.h"
#include "frontend/script/mutable_part.h"
#include "frontend/trace/executed_code.h"

namespace respool {

// What a tracked run changes in the objects that it can reach. Code often sets a flag and resets it later, so a run
// that is cut short can leave them changed. What others change meanwhile must stay.
class StoreLog {
 public:
  StoreLog(const Snapshot& state, const FlatArguments& arguments);

  // Null where the run stores nothing, as at first.
  using Window = std::shared_ptr<const Stores>;

  // From now on, the changes that fit this are the run's.
  void open(Window window) noexcept;
  const Window& window() const { return window_; }

  // Takes back the run's changes, but for those that another has overwritten. A run that has come to its end has left
  // things as they were, unless it has overwritten another's change.
  void undo(bool has_come_to_end);

 private:
  using Contents = MutablePart::Contents;

  struct Part {
    MutablePart state;
    Contents seen;
    const uint64_t* version;  // of a dict, where Python keeps one
    uint64_t seen_version;
  };

  struct Change {
    size_t part;
    bool is_own;
    Contents before;
    Contents after;
  };

  void add(PyObject* object, ObjectKind kind, StatePart part, const NameFilter& filter);
  void look_at_names();
  void look_at(size_t index, bool may_be_own = true);
  bool fits_window(const Part& part, const Contents& now) const;

  std::vector<Part> parts_;
  std::vector<Change> changes_;  // those of others too, since to free what they replaced could run Python
  std::unordered_multimap<PyObject*, size_t> watched_;
  std::vector<size_t> with_names_;  // and not watched
  std::vector<size_t> with_items_;
  uint64_t log_position_ = 0;
  Window window_;
  bool is_looking_ = false;  // whatever a reading calls is intercepted too
  Reading scratch_;
};

}  // namespace respool

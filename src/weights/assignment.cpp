#include "weights/assignment.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <tuple>

#include "weights/error.h"
#include "weights/listing.h"

namespace respool::weights {
namespace {

// The bytes of a storage from a view's first element to its last.
struct Span {
  int64_t begin = 0;
  int64_t end = 0;
  bool dense = true;  // the view has every one of them
};

Span span_of(const Slot& slot) {
  if (std::count(slot.shape.begin(), slot.shape.end(), 0)) return {};
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (size_t axis = 0; axis < slot.shape.size(); ++axis) {
    if (slot.shape[axis] > 1) axes.emplace_back(slot.strides[axis], slot.shape[axis]);
  }
  std::sort(axes.begin(), axes.end());
  int64_t extent = 1;
  bool dense = true;
  for (const auto& [stride, size] : axes) {
    dense = dense && stride <= extent;
    extent += stride * (size - 1);
  }
  const int64_t width = slot.type.bits / 8;
  return {slot.offset * width, (slot.offset + extent) * width, dense};
}

auto view_of(const Slot& slot) { return std::tie(slot.type.name, slot.offset, slot.shape, slot.strides); }

void check_fit(const Slot& slot, const StoredTensor& tensor) {
  const Kind from = tensor.type->kind;
  const Kind to = slot.type.kind;
  // Old checkpoints hold counters and masks in any type. A parameter of another kind is a quantised one.
  const bool plain_numbers = (from == Kind::Integer || from == Kind::Float) && to != Kind::Packed;
  const bool same_kind = from == to && (from == Kind::Float || from == Kind::Complex);
  if (tensor.type->name != slot.type.name && !same_kind && (slot.is_parameter || !plain_numbers)) {
    tensor.fail(fmt::format("it is {}, which is not converted to the {} of the model's {}. Is one of them quantised?",
                            tensor.type->name, slot.type.name, slot.name));
  }
  std::vector<int64_t> shape = slot.shape;
  if (from == Kind::Packed && !shape.empty()) shape.back() *= slot.type.bits / tensor.type->bits;
  if (shape != tensor.shape) {
    tensor.fail(fmt::format("its shape is [{}], but the model's {} has [{}]", fmt::join(tensor.shape, ", "), slot.name,
                            fmt::join(shape, ", ")));
  }
}

std::string_view module_of(std::string_view name) { return name.substr(0, name.rfind('.') + 1); }

// An 8-bit float converts without complaint, but means nothing without its scale.
void check_scales(const Assignment& assignment) {
  std::map<std::string_view, const StoredTensor*> scales;
  for (const StoredTensor* tensor : assignment.unused) {
    const std::string_view module = module_of(tensor->name);
    if (tensor->name.find("scale", module.size()) != std::string::npos) scales.emplace(module, tensor);
  }
  for (const Source& source : assignment.sources) {
    if (!source.tensor || source.tensor->type->bits > 8) continue;
    if (const auto scale = scales.find(module_of(source.tensor->name)); scale != scales.end()) {
      source.tensor->fail(fmt::format("it is quantised, and the model has no place for its {}", scale->second->name));
    }
  }
}

// Settles the slots of one storage.
class Ties {
 public:
  Ties(std::span<const Slot> slots, std::vector<Source>& sources, const std::vector<size_t>& members)
      : slots_(slots), sources_(sources) {
    for (const size_t member : members) {
      if (sources[member].tensor) read_once(member);
    }
    merge_spans();
    for (const size_t member : members) {
      if (!sources[member].tensor && is_filled(slots[member])) sources[member].fate = Fate::Shared;
    }
  }

 private:
  // The slot through which this very view is read.
  const size_t* duplicate_of(const Slot& slot) const {
    const auto found =
        std::find_if(read_.begin(), read_.end(), [&](size_t other) { return view_of(slots_[other]) == view_of(slot); });
    return found == read_.end() ? nullptr : &*found;
  }

  void read_once(size_t member) {
    Source& source = sources_[member];
    const size_t* duplicate = duplicate_of(slots_[member]);
    if (!duplicate) {
      source.fate = Fate::Read;
      read_.push_back(member);
    } else if (same_contents(*source.tensor, *sources_[*duplicate].tensor)) {
      source.tensor = nullptr;
    } else if (slots_[member].can_untie) {
      source.fate = Fate::Untied;
    } else {
      source.tensor->fail(
          fmt::format("it differs from {}, but the model has one module for both", sources_[*duplicate].tensor->name));
    }
  }

  void merge_spans() {
    std::vector<std::pair<Span, size_t>> spans;
    spans.reserve(read_.size());
    for (const size_t member : read_) spans.emplace_back(span_of(slots_[member]), member);
    std::sort(spans.begin(), spans.end(), [](auto& a, auto& b) { return a.first.begin < b.first.begin; });
    int64_t reach = 0;
    for (size_t i = 0; i < spans.size(); ++i) {
      const Span& span = spans[i].first;
      const bool meets_next = i + 1 < spans.size() && spans[i + 1].first.begin < span.end;
      sources_[spans[i].second].overlaps = span.begin < reach || meets_next;
      reach = std::max(reach, span.end);
      if (!span.dense) continue;
      if (filled_.empty() || filled_.back().end < span.begin) filled_.push_back(span);
      filled_.back().end = std::max(filled_.back().end, span.end);
    }
  }

  bool is_filled(const Slot& slot) const {
    const Span span = span_of(slot);
    const auto holds = [&](const Span& filled) { return filled.begin <= span.begin && span.end <= filled.end; };
    return (span.end == 0 && !slot.has_values) || duplicate_of(slot) ||
           std::any_of(filled_.begin(), filled_.end(), holds);
  }

  std::span<const Slot> slots_;
  std::vector<Source>& sources_;
  std::vector<size_t> read_;
  std::vector<Span> filled_;
};

void check_complete(std::span<const Slot> slots, const Assignment& assignment, const std::string& path) {
  std::vector<std::string> missing;
  std::vector<std::string> never_saved;
  for (size_t i = 0; i < slots.size(); ++i) {
    if (!slots[i].is_needed) continue;
    const Fate fate = assignment.sources[i].fate;
    const Role role = slots[i].role;
    if (fate == Fate::Unfilled) (role >= Role::Unsaved ? never_saved : missing).push_back(slots[i].name);
    if (fate == Fate::Kept && role == Role::State) missing.push_back(slots[i].name);
  }
  if (!missing.empty()) {
    std::vector<std::string> unused;
    unused.reserve(assignment.unused.size());
    for (const StoredTensor* tensor : assignment.unused) unused.push_back(tensor->name);
    throw Error(fmt::format("{}: it lacks the model's {}.{} Pass strict=False to load the rest", path, listing(missing),
                            unused.empty() ? "" : " The model has no place for its " + listing(unused) + "."));
  }
  if (!never_saved.empty()) {
    throw Error(
        fmt::format("{}: the model's {} would stay on the meta device, since checkpoints do not hold such tensors. "
                    "Build the model under respool.meta_init(), or use respool.to_meta(model, keep_buffers=True), "
                    "which also serves a model that makes them on its parameters' device",
                    path, listing(never_saved)));
  }
}

}  // namespace

Assignment assign(std::span<const Slot> slots, const Checkpoint& checkpoint, const Naming& naming, bool strict) {
  std::vector<std::string> names;
  names.reserve(slots.size());
  for (const Slot& slot : slots) names.push_back(slot.name);
  const std::vector<const StoredTensor*> matches = match_names(names, checkpoint.tensors(), naming);

  Assignment assignment;
  std::set<const StoredTensor*> used;
  std::map<const void*, std::vector<size_t>> by_storage;
  for (size_t i = 0; i < slots.size(); ++i) {
    const Slot& slot = slots[i];
    // What the constructor has made stands, as under load_state_dict, even if older checkpoints hold it.
    const bool stands = slot.role >= Role::Unsaved && slot.has_values;
    const StoredTensor* tensor = stands || !slot.is_read ? nullptr : matches[i];
    if (tensor) check_fit(slot, *tensor);
    assignment.sources.push_back({slot.has_values ? Fate::Kept : Fate::Unfilled, tensor});
    used.insert(tensor);
    by_storage[slot.storage].push_back(i);
  }
  for (const StoredTensor& tensor : checkpoint.tensors()) {
    if (!used.contains(&tensor)) assignment.unused.push_back(&tensor);
  }
  check_scales(assignment);
  for (const auto& [storage, members] : by_storage) const Ties ties(slots, assignment.sources, members);
  if (strict) check_complete(slots, assignment, checkpoint.path());
  return assignment;
}

}  // namespace respool::weights

#include "weights/assignment.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <tuple>

#include "weights/blocks.h"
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
  return {slot.offset * width, (slot.offset + extent) * width, dense || slot.is_tile};
}

auto view_of(const Slot& slot) { return std::tie(slot.type.name, slot.offset, slot.shape, slot.strides); }

void check_shape(const Slot& slot, const StoredTensor& tensor) {
  std::vector<int64_t> shape = slot.shape;
  if (tensor.type->kind == Kind::Packed && !shape.empty()) shape.back() *= slot.type.bits / tensor.type->bits;
  if (shape != tensor.shape) {
    tensor.fail(fmt::format("its shape is [{}], but the model's {} has [{}]", fmt::join(tensor.shape, ", "), slot.name,
                            fmt::join(shape, ", ")));
  }
}

bool stays_packed(const Slot& slot, const StoredTensor& tensor) {
  if (slot.type.name != "U8" || slot.is_tile || tensor.type->name == "U8") return false;
  return slot.packing || tensor.type->kind == Kind::Blocks;
}

void check_packing(const Slot& slot, const StoredTensor& tensor) {
  if (slot.packing && slot.packing != tensor.type) {
    tensor.fail(fmt::format("it is {}, but the model's {} is {}", tensor.type->name, slot.name, slot.packing->name));
  }
  for (const std::vector<int64_t>& shape : {tensor.shape, tensor.file_shape}) {
    if (shape_in_bytes(*tensor.type, shape) == slot.shape) return;
  }
  tensor.fail(fmt::format("it is {} in {} bytes, which do not have the shape [{}] of the model's {}", tensor.layout(),
                          tensor.bytes, fmt::join(slot.shape, ", "), slot.name));
}

void check_unpacking(const StoredTensor& tensor) {
  if (can_unpack(*tensor.type)) return;
  tensor.fail(fmt::format("it is {}, which respool does not unpack. Take a file of another type", tensor.type->name));
}

Form fit(const Slot& slot, const StoredTensor& tensor) {
  const Kind from = tensor.type->kind;
  const Kind to = slot.type.kind;
  if (stays_packed(slot, tensor)) {
    check_packing(slot, tensor);
    return Form::Bytes;
  }
  // Old checkpoints hold counters and masks in any type. A parameter of another kind is a quantised one.
  const bool plain_numbers = (from == Kind::Integer || from == Kind::Float) && to != Kind::Packed;
  const bool same_kind = from == to && (from == Kind::Float || from == Kind::Complex);
  const bool unpacks = from == Kind::Blocks && to == Kind::Float;
  if (tensor.type->name != slot.type.name && !same_kind && !unpacks && (slot.is_parameter || !plain_numbers)) {
    tensor.fail(fmt::format("it is {}, which is not converted to the {} of the model's {}. Is one of them quantised?",
                            tensor.type->name, slot.type.name, slot.name));
  }
  if (unpacks) check_unpacking(tensor);
  check_shape(slot, tensor);
  return unpacks ? Form::Decoded : Form::Values;
}

// Decides which scales are applied, and so which stored tensors are left over.
void settle_scales(std::span<const Slot> slots, const Checkpoint& checkpoint, Assignment& assignment) {
  Names taken;
  std::set<const StoredTensor*> used;
  for (const Source& source : assignment.sources) {
    if (source.tensor && used.insert(source.tensor).second) taken.insert(source.tensor->name_in_file());
  }
  std::set<std::string_view> applied;
  std::set<std::string_view> modules;
  for (size_t i = 0; i < slots.size(); ++i) {
    Source& source = assignment.sources[i];
    source.scale = source.tensor ? scale_for(*source.tensor, slots[i].type, taken) : nullptr;
    if (!source.scale) continue;
    source.form = Form::Decoded;
    applied.insert(source.scale->tensor.name);
    modules.insert(module_of(source.scale->tensor.name));
  }
  for (const StoredTensor& tensor : checkpoint.tensors()) {
    const std::string& name = tensor.name_in_file();
    const bool is_void = describes_scaling(tensor) &&
                         (name.ends_with("scaled_fp8") ? !modules.empty() : modules.contains(module_of(name)));
    if (!used.contains(&tensor) && !applied.contains(name) && !is_void) assignment.unused.push_back(&tensor);
  }
}

bool same_values(const Source& a, const Source& b) {
  if (!same_contents(*a.tensor, *b.tensor)) return false;
  if (!a.scale || !b.scale) return a.scale == b.scale;
  return !a.tensor->cut && !b.tensor->cut && same_contents(a.scale->tensor, b.scale->tensor);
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
    } else if (same_values(source, sources_[*duplicate])) {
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
    const bool is_tiled =
        std::all_of(read_.begin(), read_.end(), [&](size_t member) { return slots_[member].is_tile; });
    int64_t reach = 0;
    for (size_t i = 0; i < spans.size(); ++i) {
      const Span& span = spans[i].first;
      const bool meets_next = i + 1 < spans.size() && spans[i + 1].first.begin < span.end;
      sources_[spans[i].second].overlaps = !is_tiled && (span.begin < reach || meets_next);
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
  std::map<const void*, std::vector<size_t>> by_storage;
  for (size_t i = 0; i < slots.size(); ++i) {
    const Slot& slot = slots[i];
    // What the constructor has made stands, as under load_state_dict, even if older checkpoints hold it.
    const bool stands = slot.role >= Role::Unsaved && slot.has_values;
    const StoredTensor* tensor = stands || !slot.is_read ? nullptr : matches[i];
    const Form form = tensor ? fit(slot, *tensor) : Form::Values;
    assignment.sources.push_back({slot.has_values ? Fate::Kept : Fate::Unfilled, tensor, false, form});
    if (matches[i] && !slot.is_read && !stands && stays_packed(slot, *matches[i])) {
      check_packing(slot, *matches[i]);
      assignment.packed.insert(matches[i]);
    }
    by_storage[slot.storage].push_back(i);
  }
  settle_scales(slots, checkpoint, assignment);
  for (const auto& [storage, members] : by_storage) const Ties ties(slots, assignment.sources, members);
  if (strict) check_complete(slots, assignment, checkpoint.path());
  return assignment;
}

std::vector<Source> hand_over(const Names& names, const Checkpoint& checkpoint, const Assignment& assignment) {
  std::vector<Source> sources;
  std::set<std::pair<std::string_view, std::string_view>> handed;  // the module as it is now, and the file's name
  for (const StoredTensor& tensor : checkpoint.tensors()) {
    if (!names.contains(tensor.name)) continue;
    const bool is_packed = assignment.packed.contains(&tensor);
    const Form form = is_packed ? Form::Bytes : tensor.type->kind == Kind::Blocks ? Form::Decoded : Form::Values;
    if (form == Form::Decoded) check_unpacking(tensor);
    sources.push_back({Fate::Read, &tensor, false, form});
    handed.emplace(module_of(tensor.name), tensor.name_in_file());
  }
  for (const Source& source : sources) {
    if (!source.tensor->companions) continue;
    for (const StoredTensor& companion : source.tensor->companions->tensors) {
      if (describes_scaling(companion) || handed.contains({module_of(source.tensor->name), companion.name})) continue;
      source.tensor->fail(fmt::format("it is quantised, and its load hook would not get its {}", companion.name));
    }
  }
  return sources;
}

}  // namespace respool::weights

#include "engine/launch/state_backup.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <set>

#include "engine/aten/aten_call.h"
#include "engine/aten/op_rules.h"
#include "engine/aten/private_generators.h"
#include "engine/aten/tensors.h"

namespace respool {
namespace {

// The elements of a view, once each. An expanded dimension adds none.
View without_repeats(View view) {
  for (size_t d = 0; d < view.sizes.size(); ++d) view.sizes[d] = view.strides[d] == 0 ? 1 : view.sizes[d];
  return view;
}

// An operator from outside ATen may take a view only for where it starts, as a Triton kernel does.
View all_bytes_of(BufferId buffer, int64_t bytes) {
  View view{.buffer = buffer, .sizes = {bytes}, .strides = {1}};
  set_type(view, at::kByte);
  return view;
}

WrittenPart part_of(const Op& op, const View& view) {
  WrittenPart part{as_integers(without_repeats(view))};
  if (part.view.sizes != view.sizes) return part;
  const AtenCall& call = aten_call(op);
  part.indexing = Indexing::of(call.handle, call.arguments, std::ssize(view.sizes));
  if (part.indexing.position < 0) return part;
  for (int arg : call.hole_at(part.indexing.position)->args) {
    part.indices.push_back(arg < 0 ? std::nullopt : std::optional(op.args[arg]));
  }
  return part;
}

// Keeps the values that are saved of a buffer under twice its size, however often it is written.
class Coverage {
 public:
  void add(WrittenPart part, const Buffer& buffer, std::vector<WrittenPart>& parts) {
    const View& view = part.view;
    if (views_.contains({view.offset, view.item_size, view.sizes, view.strides})) return;
    if (part.indices.empty()) views_.emplace(view.offset, view.item_size, view.sizes, view.strides);
    const bool has_copy = bytes_ > buffer.bytes;
    if (part.indices.empty() || part.has_mask()) bytes_ += view.numel() * view.item_size;
    if (bytes_ > buffer.bytes) part.source = has_copy ? WrittenPart::Source::EarlierCopy : WrittenPart::Source::NewCopy;
    if (part.source == WrittenPart::Source::NewCopy) part.copy_bytes = buffer.bytes;
    parts.push_back(std::move(part));
  }

 private:
  std::set<std::tuple<int64_t, int, Dims, Dims>> views_;
  int64_t bytes_ = 0;
};

}  // namespace

bool WrittenPart::has_mask() const {
  return std::ranges::any_of(indices, [](const auto& index) { return index && index->item_size == 1; });
}

int64_t WrittenPart::bytes() const {
  int64_t of_indices = 0;
  for (const std::optional<View>& index : indices) of_indices += index ? index->numel() * index->item_size : 0;
  if (source != Source::Own) return copy_bytes + of_indices;
  if (has_mask()) return view.numel() * view.item_size + of_indices;
  int64_t each = static_cast<uint8_t>(view.item_size);
  Dims broadcast;  // the indices' sizes, from the last
  for (int64_t d = 0; d < std::ssize(view.sizes); ++d) {
    const int64_t place = d - indexing.skipped_dims;
    if (place < 0 || place >= std::ssize(indices) || !indices[place]) {
      each *= indexing.scatter_dim ? 1 : view.sizes[d];
      continue;
    }
    const Dims& sizes = indices[place]->sizes;
    broadcast.resize(std::max(broadcast.size(), sizes.size()), 1);
    for (size_t i = 0; i < sizes.size(); ++i) broadcast[i] = std::max(broadcast[i], sizes[sizes.size() - 1 - i]);
  }
  return product(broadcast) * each + of_indices;
}

std::vector<std::vector<WrittenPart>> find_written_parts(const Plan& plan) {
  const Tape& tape = plan.tape;
  std::vector<std::vector<WrittenPart>> parts(plan.steps.size());
  std::map<BufferId, Coverage> covered;
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    const Step& step = plan.steps[i];
    for (int index : step.kernel ? step.kernel->ops : std::vector{step.op}) {
      const Op& op = tape.ops[index];
      for (int arg : op.written) {
        const Buffer& buffer = tape.buffers[op.args[arg].buffer];
        const View view = op.traits.foreign ? all_bytes_of(op.args[arg].buffer, buffer.bytes) : op.args[arg];
        if (buffer.is_external() && view.numel() > 0) covered[view.buffer].add(part_of(op, view), buffer, parts[i]);
      }
    }
  }
  return parts;
}

void StateBackup::save(std::span<const WrittenPart> parts, Frame& frame) {
  for (const WrittenPart& part : parts) {
    Saved saved{&part, {}, Selection(part.indexing)};
    for (const std::optional<View>& index : part.indices) {
      saved.selection.add_index(index ? frame.tensor(*index) : at::Tensor());
    }
    if (!frame.is_private() && part.source == WrittenPart::Source::Own) {
      saved.values = saved.selection.read(frame.tensor(part.view));
    } else if (!frame.is_private() && part.source == WrittenPart::Source::NewCopy) {
      saved.values = frame.bytes(part.view.buffer).clone();
    }
    saved_.push_back(std::move(saved));
  }
}

void StateBackup::save(const c10::OperatorHandle& handle, c10::ArrayRef<c10::IValue> arguments,
                       const at::Tensor& written) {
  if (written.numel() == 0) return;
  const View view = is_of_aten(handle) ? as_integers(without_repeats(layout_of(written)))
                                       : all_bytes_of(-1, static_cast<int64_t>(written.storage().nbytes()));
  const Indexing indexing =
      written.sizes().equals(view.sizes) ? Indexing::of(handle, arguments, written.dim()) : Indexing();
  Saved saved{nullptr, make_tensor(written.storage(), 0, view), Selection(indexing)};
  if (indexing.position >= 0) {
    const c10::IValue& indices = arguments[indexing.position];
    for (const c10::IValue& index : indices.isList() ? indices.toListRef() : c10::ArrayRef(&indices, 1)) {
      saved.selection.add_index(index.isTensor() ? index.toTensor() : at::Tensor());
    }
  }
  saved.values = saved.selection.read(saved.target);
  saved_.push_back(std::move(saved));
}

bool StateBackup::draw(std::span<const at::Generator> generators, c10::function_ref<bool()> op) {
  const size_t first = draws_.size();
  for (const at::Generator& generator : generators) {
    const at::Tensor state = state_of(generator);
    draws_.push_back({generator, state, state});
  }
  const auto note_ends = [&] {
    for (Draw& draw : std::span(draws_).subspan(first)) draw.after = state_of(draw.generator);
  };
  try {
    const bool is_as_recorded = op();
    note_ends();
    return is_as_recorded;
  } catch (...) {
    note_ends();
    throw;
  }
}

void StateBackup::append(const StateBackup& later) {
  saved_.insert(saved_.end(), later.saved_.begin(), later.saved_.end());
}

bool StateBackup::has_shared_memory(Frame* frame) const {
  if (frame && frame->is_private()) return false;
  return std::ranges::any_of(saved_, [&](const Saved& saved) {
    const c10::Storage& storage = saved.part ? frame->storage(saved.part->view.buffer) : saved.target.storage();
    return storage.device().is_cpu() && !storage.resizable();
  });
}

void StateBackup::restore(Frame* frame) {
  if (frame && frame->is_private()) return;
  const std::vector<Saved> all = std::exchange(saved_, {});
  const std::vector<Draw> draws = std::exchange(draws_, {});
  std::map<BufferId, c10::Storage> copies;
  for (const Saved& saved : all) {
    if (saved.part && saved.part->source == WrittenPart::Source::NewCopy)
      copies[saved.part->view.buffer] = saved.values.storage();
  }
  std::for_each(all.rbegin(), all.rend(), [&](const Saved& saved) {
    const WrittenPart* part = saved.part;
    // A new tensor, since one that was made in inference mode may be written only in that mode.
    const at::Tensor whole =
        part ? frame->tensor(part->view) : make_tensor(saved.target.storage(), 0, layout_of(saved.target));
    const bool is_in_copy = part && part->source != WrittenPart::Source::Own;
    const at::Tensor values = is_in_copy ? make_tensor(copies.at(part->view.buffer), 0, part->view) : saved.values;
    try {
      saved.selection.write(whole, is_in_copy ? saved.selection.read(values) : values);
    } catch (const c10::Error&) {
      // The op has failed on these indices too, perhaps halfway. They were not used to save, so all was saved.
      if (values.sizes() != whole.sizes()) throw;
      whole.copy_(values);
    }
  });
  std::for_each(draws.rbegin(), draws.rend(), [](Draw draw) {
    const std::lock_guard lock(draw.generator.mutex());
    if (same_bits(draw.generator.get_state(), draw.after)) draw.generator.set_state(draw.before);
  });
}

std::vector<at::Tensor> StateBackup::read(Frame& frame) const {
  std::vector<at::Tensor> values;
  values.reserve(saved_.size());
  for (const Saved& saved : saved_) {
    const WrittenPart& part = *saved.part;
    if (part.source == WrittenPart::Source::Own) values.push_back(saved.selection.read(frame.tensor(part.view)).cpu());
    if (part.source == WrittenPart::Source::NewCopy) values.push_back(frame.bytes(part.view.buffer).cpu());
  }
  return values;
}

}  // namespace respool

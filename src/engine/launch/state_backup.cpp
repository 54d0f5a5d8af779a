#include "engine/launch/state_backup.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <set>

#include "base/names.h"
#include "engine/aten/op_rules.h"
#include "engine/aten/private_generators.h"
#include "engine/aten/tensors.h"

namespace respool {
namespace {

View byte_range(BufferId buffer, int64_t begin, int64_t end) {
  View view{.buffer = buffer, .offset = begin, .sizes = {end - begin}, .strides = {1}};
  set_type(view, at::kByte);
  return view;
}

// The same elements as integers, for which every indexing op has a kernel.
View as_integers(View view) {
  for (const c10::ScalarType type : {at::kByte, at::kShort, at::kInt, at::kLong}) {
    if (std::cmp_equal(c10::elementSize(type), view.item_size)) set_type(view, type);
  }
  return view;
}

// Narrows a part to the elements that its op picks by index, as a cache's update does. The others may be another
// thread's to write.
void add_indices(const Op& op, WrittenPart& part) {
  const AtenCall& call = aten_call(op);
  const std::string_view name = base_name(call.handle);
  const auto tensors_of = [&](const char* parameter) {
    std::vector<std::optional<View>> views;
    for (int arg : call.hole_at(*call.handle.schema().argumentIndexWithName(parameter))->args) {
      views.push_back(arg < 0 ? std::nullopt : std::optional(op.args[arg]));
    }
    return views;
  };
  const auto dim = [&] {
    return c10::maybe_wrap_dim(argument(call.handle, call.arguments, "dim")->toInt(), std::ssize(part.view.sizes));
  };
  if (is_one_of(name, {"index_put_", "_index_put_impl_"})) {
    part.indices = tensors_of("indices");
  } else if (is_one_of(name, {"index_copy_", "index_fill_", "index_add_", "index_reduce_"})) {
    part.indices = tensors_of("index");
    part.indices.insert(part.indices.begin(), dim(), std::nullopt);
  } else if (is_one_of(name, {"scatter_", "scatter_add_", "scatter_reduce_"})) {
    part.indices = tensors_of("index");
    part.scatter_dim = dim();
  } else if (is_one_of(name, {"masked_fill_", "masked_scatter_"})) {
    part.indices = tensors_of("mask");
    part.broadcasts_mask = true;
  }
}

// A fused kernel stores every element, and its mask may never be in memory.
WrittenPart part_of(const Op& op, const View& view, bool is_fused) {
  if (!is_nested(view.sizes, view.strides)) return {byte_range(view.buffer, view.begin_byte(), view.end_byte())};
  WrittenPart part{as_integers(view)};
  if (!is_fused) add_indices(op, part);
  return part;
}

// Keeps what is saved of a buffer under twice its size, however often it is written.
class Coverage {
 public:
  void add(WrittenPart part, const Buffer& buffer, std::vector<WrittenPart>& parts) {
    const View& view = part.view;
    if (is_whole_ || views_.contains({view.offset, view.item_size, view.sizes, view.strides})) return;
    if (part.indices.empty()) views_.emplace(view.offset, view.item_size, view.sizes, view.strides);
    if (part.indices.empty() || part.has_mask()) bytes_ += view.numel() * view.item_size;
    is_whole_ = bytes_ > buffer.bytes;
    parts.push_back(is_whole_ ? WrittenPart{byte_range(view.buffer, 0, buffer.bytes)} : std::move(part));
  }

 private:
  std::set<std::tuple<int64_t, int, Dims, Dims>> views_;
  int64_t bytes_ = 0;
  bool is_whole_ = false;
};

}  // namespace

bool WrittenPart::has_mask() const {
  return std::ranges::any_of(indices, [](const auto& index) { return index && index->item_size == 1; });
}

int64_t WrittenPart::bytes() const {
  if (has_mask()) return view.numel() * (view.item_size + 1);
  int64_t picked = 1;
  int64_t each = static_cast<uint8_t>(view.item_size);
  int64_t of_indices = 0;
  Dims broadcast;  // the indices' sizes, from the last
  for (size_t d = 0; d < view.sizes.size(); ++d) {
    if (d >= indices.size() || !indices[d]) {
      each *= scatter_dim ? 1 : view.sizes[d];
      continue;
    }
    const Dims& sizes = indices[d]->sizes;
    broadcast.resize(std::max(broadcast.size(), sizes.size()), 1);
    for (size_t i = 0; i < sizes.size(); ++i) broadcast[i] = std::max(broadcast[i], sizes[sizes.size() - 1 - i]);
    of_indices += indices[d]->numel() * indices[d]->item_size;
  }
  for (int64_t size : broadcast) picked *= size;
  return picked * each + of_indices;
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
        const View& view = op.args[arg];
        const Buffer& buffer = tape.buffers[view.buffer];
        if (buffer.is_external() && view.numel() > 0)
          covered[view.buffer].add(part_of(op, view, step.kernel.has_value()), buffer, parts[i]);
      }
    }
  }
  return parts;
}

at::Tensor StateBackup::Saved::read(Frame& frame) const {
  const at::Tensor whole = frame.tensor(part->view);
  if (indices.empty() || part->has_mask()) return whole.clone();
  return part->scatter_dim ? whole.gather(*part->scatter_dim, *indices.get(0)) : whole.index(indices);
}

void StateBackup::Saved::write(Frame& frame) const {
  const at::Tensor whole = frame.tensor(part->view);
  if (indices.empty()) {
    whole.copy_(values);
  } else if (part->scatter_dim) {
    whole.scatter_(*part->scatter_dim, *indices.get(0), values);
  } else if (part->broadcasts_mask) {
    const at::Tensor mask = indices.get(0)->expand_as(whole);
    whole.masked_scatter_(mask, values.masked_select(mask));
  } else {
    whole.index_put_(indices, part->has_mask() ? values.index(indices) : values);
  }
}

void StateBackup::save(std::span<const WrittenPart> parts, Frame& frame) {
  for (const WrittenPart& part : parts) {
    Saved saved;
    saved.part = &part;
    for (const std::optional<View>& index : part.indices) {
      saved.indices.push_back(index ? std::optional(frame.tensor(*index).clone()) : std::nullopt);
    }
    if (!frame.is_private()) saved.values = saved.read(frame);
    saved_.push_back(std::move(saved));
  }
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

void StateBackup::restore(Frame& frame) const {
  if (frame.is_private()) return;
  std::for_each(saved_.rbegin(), saved_.rend(), [&](const Saved& saved) { saved.write(frame); });
  std::for_each(draws_.rbegin(), draws_.rend(), [](Draw draw) {
    const std::lock_guard lock(draw.generator.mutex());
    if (same_bits(draw.generator.get_state(), draw.after)) draw.generator.set_state(draw.before);
  });
}

std::vector<at::Tensor> StateBackup::read(Frame& frame) const {
  std::vector<at::Tensor> values;
  values.reserve(saved_.size());
  for (const Saved& saved : saved_) values.push_back(saved.read(frame).cpu());
  return values;
}

}  // namespace respool

#include "engine/aten/cached_casts.h"

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <numeric>

#include "engine/aten/autocast.h"
#include "engine/aten/tensors.h"

namespace respool {

bool autocast_cache_outlives_call() {
  at::autocast::increment_nesting();
  return at::autocast::decrement_nesting() > 0 ||
         !c10::impl::tls_local_dispatch_key_set().excluded_.has_all(c10::autocast_dispatch_keyset);
}

at::Tensor cached_cast_of(const at::Tensor& tensor, c10::ScalarType type) {
  if (!tensor.requires_grad() || !tensor.is_leaf() || tensor.is_view() || tensor.scalar_type() != at::kFloat) return {};
  const AutocastCache on(true);
  const auto cast = [&] { return at::autocast::cached_cast(type, tensor, tensor.device().type()); };
  // Torch's other conditions, such as that on inference mode, differ between its versions.
  const at::Tensor first = cast();
  return first.is_same(cast()) && !first.is_same(tensor) ? first : at::Tensor();
}

Recording with_casts_as_inputs(Recording recording) {
  if (recording.casts.empty()) return recording;
  Tape& tape = recording.tape;
  std::vector<BufferId> order(tape.buffers.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_partition(order.begin(), order.end(),
                        [&](BufferId b) { return tape.buffers[b].kind == Buffer::Kind::Input; });

  std::vector<BufferId> new_id(order.size());
  std::vector<Buffer> buffers;
  std::vector<ExternalBuffer> sources;
  for (BufferId b : order) {
    new_id[b] = static_cast<BufferId>(buffers.size());
    buffers.push_back(tape.buffers[b]);
    sources.push_back(std::move(recording.sources[b]));
  }
  tape.buffers = std::move(buffers);
  recording.sources = std::move(sources);
  const auto renumber = [&](View& view) { view.buffer = view.buffer < 0 ? view.buffer : new_id[view.buffer]; };
  for (Op& op : tape.ops) {
    std::ranges::for_each(op.args, renumber);
    std::ranges::for_each(op.results, renumber);
  }
  std::ranges::for_each(recording.outputs, renumber);
  for (CachedCast& cast : recording.casts) renumber(cast.result);
  return recording;
}

bool append_cached_casts(const Recording& recording, std::vector<Input>& inputs) {
  const AutocastCache on(true);
  for (const CachedCast& cast : recording.casts) {
    const at::Tensor weight(cast.weight.lock());
    TORCH_CHECK(weight.defined(), "a weight was freed while its model was running");
    const c10::DeviceType device = weight.device().type();
    const AutocastType type(device, cast.type);
    const at::Tensor result = at::autocast::cached_cast(cast.type, weight, device);
    View layout = layout_of(result);
    layout.buffer = cast.result.buffer;
    if (layout != cast.result || result.device() != weight.device()) return false;
    inputs.push_back({result.storage(), 0, static_cast<int64_t>(result.nbytes()), 16, true});
  }
  return true;
}

}  // namespace respool

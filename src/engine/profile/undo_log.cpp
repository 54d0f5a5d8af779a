#include "engine/profile/undo_log.h"

#include "engine/aten/op_rules.h"
#include "engine/aten/recording_pause.h"
#include "engine/aten/tensor_arguments.h"
#include "engine/aten/tensors.h"

namespace respool {

namespace {

// A kernel can write its result or its scratch before any op has returned that, so a write may prove to be to nothing
// that existed before the call.
template <typename Writes, typename Storages>
void drop_temporaries(Writes& written, const Storages& made) {
  std::erase_if(written, [&](const auto& entry) {
    return made.contains(entry.first) || entry.second.bytes.storage().use_count() == 1;
  });
}

}  // namespace

void UndoLog::note_write(const at::Tensor& tensor) {
  if (unsupported_kind(tensor)) return;
  const c10::Storage& storage = tensor.storage();
  if (new_.contains(storage.unsafeGetStorageImpl())) return;
  if (!written_.contains(storage.unsafeGetStorageImpl())) drop_temporaries(written_, new_);
  const auto [place, is_first] = written_.try_emplace(storage.unsafeGetStorageImpl());
  Written& written = place->second;
  ++written.writes;
  if (!is_first) return;
  written.bytes = bytes_of(storage, 0, static_cast<int64_t>(storage.nbytes()));
  const RecordingPause pause;
  written.before = written.bytes.to(at::kCPU, written.bytes.scalar_type(), false, true);
}

void UndoLog::before_op(const c10::OperatorHandle& handle, c10::ArrayRef<c10::IValue> arguments) {
  for (size_t position = 0; position < arguments.size(); ++position) {
    if (!writes_argument(handle, arguments, position)) continue;
    for_each_dense_tensor(arguments[position], [&](const at::Tensor& tensor) { note_write(tensor); });
  }
}

std::vector<UndoLog::Written> UndoLog::take() {
  drop_temporaries(written_, new_);
  new_.clear();
  std::vector<Written> taken;
  for (auto& entry : written_) {
    Written& written = entry.second;
    if (written.writes == 0) continue;
    taken.push_back({written.bytes, std::exchange(written.before, {}), std::exchange(written.writes, 0)});
  }
  return taken;
}

}  // namespace respool

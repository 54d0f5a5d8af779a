#include "engine/launch/op_backup.h"

#include <ATen/Context.h>

#include "base/scoped.h"
#include "engine/aten/op_rules.h"
#include "engine/aten/recording_pause.h"
#include "engine/aten/tensor_arguments.h"

namespace respool {
namespace {

thread_local OpBackup* backup_of_thread = nullptr;

at::Generator generator_of(const c10::OperatorHandle& handle, c10::ArrayRef<c10::IValue> arguments) {
  const c10::IValue* given = argument(handle, arguments, "generator");
  if (given && given->isGenerator() && given->toGenerator().defined()) return given->toGenerator();
  const c10::IValue* named = argument(handle, arguments, "device");
  std::optional<c10::Device> device = named && named->isDevice() ? std::optional(named->toDevice()) : std::nullopt;
  for (const c10::IValue& value : arguments) {
    for_each_dense_tensor(value, [&](const at::Tensor& tensor) { device = device.value_or(tensor.device()); });
  }
  return at::globalContext().defaultGenerator(device.value_or(c10::kCPU));
}

}  // namespace

OpBackup::OpBackup(StateBackup& backup, c10::function_ref<bool(const c10::StorageImpl*)> is_older)
    : backup_(backup),
      is_older_(is_older),
      outer_(std::exchange(backup_of_thread, this)),
      included_(compat::kRecorderKey) {}

OpBackup::~OpBackup() { backup_of_thread = outer_; }

OpBackup* OpBackup::current() { return backup_of_thread; }

void OpBackup::run(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, const torch::jit::Stack& stack,
                   c10::function_ref<void()> op) {
  if (decomposes(handle, keys)) return op();
  const Scoped inside_kernel(backup_of_thread, nullptr);
  const auto arguments = torch::jit::last(stack, handle.schema().arguments().size());
  for (size_t position = 0; position < arguments.size(); ++position) {
    if (!writes_argument(handle, arguments, position)) continue;
    for_each_dense_tensor(arguments[position], [&](const at::Tensor& tensor) {
      const RecordingPause pause;
      if (is_older_(tensor.storage().unsafeGetStorageImpl())) backup_.save(handle, arguments, tensor);
    });
  }
  if (!handle.hasTag(at::Tag::nondeterministic_seeded)) return op();
  const at::Generator generator = generator_of(handle, arguments);
  backup_.draw({&generator, 1}, [&] {
    op();
    return true;
  });
}

}  // namespace respool

#include "engine/weights/meters.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/record_function.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <algorithm>
#include <mutex>

#include "base/forks.h"
#include "cuda/memory.h"
#include "engine/aten/op_callbacks.h"
#include "engine/aten/tensor_arguments.h"

namespace respool {
namespace {

class CudaMeter final : public stream::Meter {
 public:
  CudaMeter(int device, bool reads_driver)
      : device_(device), reads_driver_(reads_driver), allocator_(*c10::getDeviceAllocator(c10::kCUDA)) {}

  Reading read() override {
    const auto stats = allocator_.getDeviceStats(static_cast<c10::DeviceIndex>(device_));
    return {stats.allocated_bytes[0].current, stats.reserved_bytes[0].current};
  }

  void trim() override { allocator_.emptyCache(); }

  int64_t in_use() override {
    if (!reads_driver_) return 0;
    const cuda::DeviceScope scope(device_);
    const cuda::MemoryInfo info = cuda::memory_info();
    return info.total - info.free;
  }

  // cuBLAS's workspace, one more block of the allocator's, and the page tables of pinned memory.
  int64_t margin(int64_t weight_bytes) const override { return (int64_t{56} << 20) + weight_bytes / 512; }

 private:
  int device_;
  bool reads_driver_;
  c10::DeviceAllocator& allocator_;
};

class CpuMeter final : public stream::Meter {
 public:
  void begin() override {
    outer_ = std::exchange(current, this);
    callback_ = add_thread_callback(at::RecordFunctionCallback(note_arguments, note_results)
                                        .needsInputs(true)
                                        .needsOutputs(true)
                                        .scopes({at::RecordScope::FUNCTION}));
  }

  void end() override {
    remove_callback(callback_);
    current = outer_;
    const std::lock_guard lock(mutex_);
    results_.clear();
    most_ = 0;
  }

  Reading read() override {
    const std::lock_guard lock(mutex_);
    return {live(), most_};
  }

  void trim() override {
    const std::lock_guard lock(mutex_);
    most_ = live();
  }

  int64_t in_use() override { return 0; }
  int64_t margin(int64_t) const override { return 0; }

 private:
  struct Arguments final : at::ObserverContext {
    c10::SmallVector<const c10::StorageImpl*, 8> storages;
  };

  static std::unique_ptr<at::ObserverContext> note_arguments(const at::RecordFunction& function) {
    auto arguments = std::make_unique<Arguments>();
    for (const c10::IValue& value : function.inputs()) {
      if (value.isStorage()) arguments->storages.push_back(value.toStorage().unsafeGetStorageImpl());
      for_each_dense_tensor(value, [&](const at::Tensor& tensor) {
        arguments->storages.push_back(tensor.storage().unsafeGetStorageImpl());
      });
    }
    return arguments;
  }

  static void note_results(const at::RecordFunction& function, at::ObserverContext* context) {
    if (!current || !context) return;
    const auto& given = static_cast<Arguments*>(context)->storages;
    for (const c10::IValue& value : function.outputs()) {
      for_each_dense_tensor(value, [&](const at::Tensor& tensor) {
        const bool is_new = !std::count(given.begin(), given.end(), tensor.storage().unsafeGetStorageImpl());
        if (is_new && tensor.is_cpu()) current->add(tensor.storage());
      });
    }
  }

  void add(const c10::Storage& storage) {
    const std::lock_guard lock(mutex_);
    const auto is_it = [&](const auto& result) {
      return result._unsafe_get_target() == storage.unsafeGetStorageImpl();
    };
    if (std::none_of(results_.begin(), results_.end(), is_it)) results_.push_back(storage.getWeakStorageImpl());
    most_ = std::max(most_, live());
  }

  int64_t live() {
    std::erase_if(results_, [](const auto& result) { return result.expired(); });
    int64_t bytes = 0;
    for (const auto& result : results_) bytes += static_cast<int64_t>(result._unsafe_get_target()->nbytes());
    return bytes;
  }

  static inline thread_local CpuMeter* current = nullptr;

  ForkSafeMutex mutex_;
  CpuMeter* outer_ = nullptr;
  at::CallbackHandle callback_ = 0;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> results_;
  int64_t most_ = 0;  // since it was trimmed
};

}  // namespace

std::unique_ptr<stream::Meter> make_cuda_meter(int device, bool reads_driver) {
  return std::make_unique<CudaMeter>(device, reads_driver);
}
std::unique_ptr<stream::Meter> make_cpu_meter() { return std::make_unique<CpuMeter>(); }

}  // namespace respool

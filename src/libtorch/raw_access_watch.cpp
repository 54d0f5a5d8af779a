#include "libtorch/raw_access_watch.h"

#include <atomic>
#include <unordered_map>

#include "base/forks.h"

namespace respool {
namespace {

thread_local Recorder* watching = nullptr;

void note_raw_access() {
  if (!watching || watching->inside_op() || watching->inside_composite_op()) return;
  watching->refuse({"it reaches a tensor's memory through data_ptr(), an accessor or storage()", "", {}});
}

struct WatchedImpl final : c10::TensorImpl {
  WatchedImpl() : TensorImpl(c10::DispatchKey::CPU, caffe2::TypeMeta::Make<float>(), c10::Device(c10::kCPU)) {}

  bool has_storage() const override {
    note_raw_access();
    return TensorImpl::has_storage();
  }

  const c10::Storage& storage() const override {
    note_raw_access();
    return TensorImpl::storage();
  }
};
static_assert(sizeof(WatchedImpl) == sizeof(c10::TensorImpl));

// In the Itanium ABI an object starts with the address of its virtual table.
std::atomic_ref<const void*> virtual_table_of(c10::TensorImpl& impl) {
  return std::atomic_ref(*reinterpret_cast<const void**>(&impl));
}

// Several threads can watch one weight.
class Watches {
 public:
  static Watches& all() {
    static auto* const watches = new Watches;
    return *watches;
  }

  // False for a subclass, such as a sparse tensor's, which is not recorded anyway.
  bool add(c10::TensorImpl& impl) {
    const std::lock_guard lock(mutex_);
    const void* table = virtual_table_of(impl);
    if (table != plain_table_ && table != watched_table_) return false;
    ++counts_[&impl];
    virtual_table_of(impl) = watched_table_;
    return true;
  }

  void remove(c10::TensorImpl& impl) {
    const std::lock_guard lock(mutex_);
    if (--counts_[&impl] > 0) return;
    counts_.erase(&impl);
    virtual_table_of(impl) = plain_table_;
  }

 private:
  Watches() {
    c10::TensorImpl plain(c10::DispatchKey::CPU, caffe2::TypeMeta::Make<float>(), c10::Device(c10::kCPU));
    WatchedImpl watched;
    plain_table_ = virtual_table_of(plain);
    watched_table_ = virtual_table_of(watched);
  }

  const void* plain_table_;
  const void* watched_table_;
  ForkSafeMutex mutex_;
  std::unordered_map<const c10::TensorImpl*, int> counts_;
};

}  // namespace

RawAccessWatch::RawAccessWatch(Recorder& recorder) : recorder_(recorder) {
  recorder.watch_results([this](c10::ArrayRef<c10::IValue> results) {
    for (const c10::IValue& result : results) {
      if (result.isTensor()) add(result.toTensor());
      if (!result.isTensorList()) continue;
      for (const c10::IValue& item : result.toListRef()) add(item.toTensor());
    }
  });
  watching = &recorder;
}

RawAccessWatch::~RawAccessWatch() {
  watching = nullptr;
  recorder_.watch_results(nullptr);
  for (const auto& impl : watched_) Watches::all().remove(*impl._unsafe_get_target());
}

void RawAccessWatch::add(const at::Tensor& tensor) {
  if (!tensor.defined()) return;
  watched_.emplace_back(tensor.getIntrusivePtr());
  if (!Watches::all().add(*tensor.unsafeGetTensorImpl())) watched_.pop_back();
}

}  // namespace respool

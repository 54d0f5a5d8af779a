#include "engine/replay/allocator_diversion.h"

#include <c10/core/CachingDeviceAllocator.h>

#include <array>
#include <atomic>
#include <cstring>
#include <mutex>

#include "base/scoped.h"
#include "cuda/driver.h"

namespace respool {
namespace {

// How c10::cuda::CUDACachingAllocator::CUDAAllocator begins.
struct CudaAllocatorEntries : c10::DeviceAllocator {
  virtual void* raw_alloc(size_t bytes) = 0;
  virtual void* raw_alloc_with_stream(size_t bytes, cuda::Stream stream) = 0;
};

// In the Itanium ABI, an offset and the type's information come before the entries.
struct Vtable {
  std::array<void*, 2> header;
  std::array<void*, 128> entries;  // twice what torch has; the rest is its library's next data, and is never used
};

Vtable torchs_vtable;
Vtable diverting_vtable;
thread_local const AllocatorDiversion::Serve* current_server = nullptr;
std::mutex diversions_mutex;  // also held while the cache is emptied
int open_diversions = 0;

// A pointer to a virtual method starts with its entry's offset, plus 1 on some processors.
template <typename Method>
size_t entry_of(Method method) {
  size_t offset = 0;
  std::memcpy(&offset, &method, sizeof offset);
  return offset / sizeof(void*);
}

template <typename Result, typename Class, typename... Args>
Result call_original(Result (Class::*method)(Args...), void* self, Args... args) {
  return reinterpret_cast<Result (*)(void*, Args...)>(torchs_vtable.entries[entry_of(method)])(self, args...);
}

template <typename Result, typename Class, typename... Args>
void replace_entry(Result (Class::*method)(Args...), Result (*function)(void*, Args...)) {
  diverting_vtable.entries[entry_of(method)] = reinterpret_cast<void*>(function);
}

c10::DataPtr diverted_allocate(void* self, size_t bytes) {
  if (const AllocatorDiversion::Serve* serve = current_server; serve && bytes > 0) {
    const Scoped undiverted(current_server, nullptr);
    if (c10::DataPtr served = (*serve)(bytes)) return served;
  }
  return call_original(&c10::Allocator::allocate, self, bytes);
}

// Raw memory goes back to the allocator by its address, and cudaMallocAsync's throws from a destructor if the capture
// has failed by then, as it does when Thrust waits for its stream.
template <auto kMethod, typename... Args>
void* refuse_raw_memory(void* self, Args... args) {
  TORCH_CHECK(!current_server, "it takes raw memory from torch's allocator");
  return call_original(kMethod, self, args...);
}

void empty_cache_unless_diverted(void* self, c10::MempoolId_t pool) {
  const std::lock_guard lock(diversions_mutex);
  if (open_diversions == 0) call_original(&c10::DeviceAllocator::emptyCache, self, pool);
}

void install_vtable(c10::Allocator& allocator) {
  TORCH_CHECK(dynamic_cast<c10::DeviceAllocator*>(&allocator), "torch's CUDA allocator is of an unknown kind");
  const std::atomic_ref vtable(*reinterpret_cast<void***>(&allocator));
  std::memcpy(&torchs_vtable, vtable.load() - torchs_vtable.header.size(), sizeof(Vtable));
  diverting_vtable = torchs_vtable;
  replace_entry(&c10::Allocator::allocate, diverted_allocate);
  replace_entry(&c10::DeviceAllocator::emptyCache, empty_cache_unless_diverted);
  replace_entry(&CudaAllocatorEntries::raw_alloc, refuse_raw_memory<&CudaAllocatorEntries::raw_alloc, size_t>);
  replace_entry(&CudaAllocatorEntries::raw_alloc_with_stream,
                refuse_raw_memory<&CudaAllocatorEntries::raw_alloc_with_stream, size_t, cuda::Stream>);
  vtable.store(diverting_vtable.entries.data());
}

}  // namespace

AllocatorDiversion::AllocatorDiversion(c10::Allocator& allocator, Serve serve)
    : serve_(std::move(serve)), outer_(current_server) {
  const std::lock_guard lock(diversions_mutex);
  if (!torchs_vtable.entries[0]) install_vtable(allocator);  // torch keeps the first allocator that it has used
  ++open_diversions;
  current_server = &serve_;
}

AllocatorDiversion::~AllocatorDiversion() {
  current_server = outer_;
  const std::lock_guard lock(diversions_mutex);
  --open_diversions;
}

}  // namespace respool

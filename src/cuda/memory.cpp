#include "cuda/memory.h"

namespace respool::cuda {
namespace {

// Values and layouts from the driver's ABI.
constexpr int kOutOfMemory = 2;
constexpr unsigned kPinForAllContexts = 1;

struct Location {
  int type = 1;  // a device
  int id = 0;
};

struct AllocationProperties {
  int type = 1;  // not migratable
  int handle_types = 0;
  Location location;
  void* windows_metadata = nullptr;
  uint64_t flags = 0;
};

struct AccessDescription {
  Location location;
  int flags = 3;  // read and write
};

struct MemoryApi {
  int (*info)(size_t*, size_t*);
  int (*granularity)(size_t*, const AllocationProperties*, int);
  int (*reserve)(char**, size_t, size_t, char*, unsigned long long);
  int (*free_addresses)(char*, size_t);
  int (*create)(uint64_t*, size_t, const AllocationProperties*, unsigned long long);
  int (*release)(uint64_t);
  int (*map)(char*, size_t, size_t, uint64_t, unsigned long long);
  int (*set_access)(char*, size_t, const AccessDescription*, size_t);
  int (*unmap)(char*, size_t);
  int (*pin)(void*, size_t, unsigned);
  int (*unpin)(void*);
  int (*upload)(char*, const char*, size_t, Stream);
  int (*download)(char*, const char*, size_t, Stream);
};

const MemoryApi& memory_api() {
  static const MemoryApi loaded = [] {
    const Library library("libcuda.so", "libcuda.so.1");
    MemoryApi calls{};
    library.bind(calls.info, "cuMemGetInfo_v2");
    library.bind(calls.granularity, "cuMemGetAllocationGranularity");
    library.bind(calls.reserve, "cuMemAddressReserve");
    library.bind(calls.free_addresses, "cuMemAddressFree");
    library.bind(calls.create, "cuMemCreate");
    library.bind(calls.release, "cuMemRelease");
    library.bind(calls.map, "cuMemMap");
    library.bind(calls.set_access, "cuMemSetAccess");
    library.bind(calls.unmap, "cuMemUnmap");
    library.bind(calls.pin, "cuMemHostRegister_v2");
    library.bind(calls.unpin, "cuMemHostUnregister");
    library.bind(calls.upload, "cuMemcpyHtoDAsync_v2");
    library.bind(calls.download, "cuMemcpyDtoHAsync_v2");
    return calls;
  }();
  return loaded;
}

}  // namespace

MemoryInfo memory_info() {
  size_t free = 0;
  size_t total = 0;
  check(memory_api().info(&free, &total), "reading the free memory");
  return {static_cast<int64_t>(free), static_cast<int64_t>(total)};
}

int64_t mapping_granularity(int device) {
  const AllocationProperties properties{.location = {.id = device}};
  size_t bytes = 0;
  check(memory_api().granularity(&bytes, &properties, 0), "asking for virtual memory");
  return static_cast<int64_t>(bytes);
}

char* reserve_addresses(int64_t bytes) {
  char* address = nullptr;
  check(memory_api().reserve(&address, bytes, 0, nullptr, 0), "reserving addresses");
  return address;
}

void free_addresses(char* address, int64_t bytes) noexcept { memory_api().free_addresses(address, bytes); }

bool map_memory(char* address, int64_t bytes, int device) {
  const AllocationProperties properties{.location = {.id = device}};
  uint64_t handle = 0;
  int status = memory_api().create(&handle, bytes, &properties, 0);
  if (status == 0) {
    status = memory_api().map(address, bytes, 0, handle, 0);
    memory_api().release(handle);  // the mapping keeps the memory
  }
  if (status == 0) {
    const AccessDescription access{properties.location};
    status = memory_api().set_access(address, bytes, &access, 1);
    if (status != 0) unmap_memory(address, bytes);
  }
  if (status == kOutOfMemory) return false;
  check(status, "mapping memory");
  return true;
}

void unmap_memory(char* address, int64_t bytes) noexcept { memory_api().unmap(address, bytes); }

bool pin(char* address, int64_t bytes) { return memory_api().pin(address, bytes, kPinForAllContexts) == 0; }

void unpin(char* address) noexcept { memory_api().unpin(address); }

void upload(char* to, const char* from, int64_t bytes, Stream stream) {
  check(memory_api().upload(to, from, bytes, stream), "copying a weight to the device");
}

void download(char* to, const char* from, int64_t bytes, Stream stream) {
  check(memory_api().download(to, from, bytes, stream), "copying a weight to the host");
}

}  // namespace respool::cuda

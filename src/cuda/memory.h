#pragma once

#include <cstdint>

#include "cuda/driver.h"

// The driver's calls for memory, on the current device. Each throws cuda::Error on a failure that it does not return.
namespace respool::cuda {

struct MemoryInfo {
  int64_t free = 0;
  int64_t total = 0;
};
MemoryInfo memory_info();

// The size of which every mapping is a multiple.
int64_t mapping_granularity(int device);

char* reserve_addresses(int64_t bytes);
void free_addresses(char* address, int64_t bytes) noexcept;
// Puts new memory behind reserved addresses. False if the device is full.
bool map_memory(char* address, int64_t bytes, int device);
void unmap_memory(char* address, int64_t bytes) noexcept;

// False if the system refuses.
bool pin(char* address, int64_t bytes);
void unpin(char* address) noexcept;

void upload(char* to, const char* from, int64_t bytes, Stream stream);
void download(char* to, const char* from, int64_t bytes, Stream stream);

}  // namespace respool::cuda

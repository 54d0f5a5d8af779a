#pragma once

#include <array>
#include <mutex>
#include <optional>
#include <string_view>

#include "cuda/driver.h"
#include "stream/compressed.h"

namespace respool::stream {

std::string_view cuda_decoder_source();

// Sends compressed weights to a GPU in pieces, each through a slot of the staging. The copies have a stream of their
// own, so the link stays busy while a piece waits for its place or for a free multiprocessor.
class CudaDecoder {
 public:
  CudaDecoder(int device, cuda::Stream copies) : device_(device), copies_(copies) {}

  // Any thread may call this. False if the kernel cannot be compiled.
  bool prepare();
  void set_staging(std::span<char> staging) { staging_ = staging; }
  // The weight is there, and `from` has been read, when the stream comes to this point. The device must be current.
  void decode(char* to, const Compressed& from, cuda::Stream stream);

 private:
  struct Slot {
    cuda::Event filled;
    cuda::Event emptied;
  };

  int device_;
  cuda::Stream copies_;
  std::once_flag prepared_;
  std::shared_ptr<cuda::Module> kernel_;
  std::span<char> staging_;
  std::array<Slot, 4> slots_;
  size_t next_slot_ = 0;
};

}  // namespace respool::stream

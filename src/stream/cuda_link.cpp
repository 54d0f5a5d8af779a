#include <algorithm>
#include <map>
#include <mutex>

#include "cuda/memory.h"
#include "stream/cuda_decoder.h"
#include "stream/link.h"

namespace respool::stream {
namespace {

// The arena is mapped in at most this many pieces.
constexpr int64_t kMaxPieces = 256;

// The first orders the uploads, and its kernels go before the model's. The second fills the staging.
std::array<cuda::Stream, 2> upload_streams(int device) {
  static std::mutex mutex;
  static std::map<int, std::array<cuda::Stream, 2>> all;
  const std::lock_guard lock(mutex);
  std::array<cuda::Stream, 2>& streams = all[device];
  if (!streams[0]) streams = {cuda::create_stream(true), cuda::create_stream()};
  return streams;
}

const cuda::Event& event_of(const Event& mark) { return *static_cast<const cuda::Event*>(mark.get()); }

// The arena's memory comes from the driver. Torch's allocator cannot give back a part of a block.
class CudaLink final : public Link {
 public:
  CudaLink(int device, int64_t most_bytes) : device_(device) {
    const cuda::DeviceScope scope(device_);
    most_bytes = std::min(most_bytes, cuda::memory_info().total);
    piece_ = round_up(most_bytes / kMaxPieces + 1, cuda::mapping_granularity(device_));
    reserved_ = round_up(most_bytes + 1, piece_);
    stream_ = upload_streams(device_)[0];
    decoder_ = std::make_unique<CudaDecoder>(device_, upload_streams(device_)[1]);
    arena_ = cuda::reserve_addresses(reserved_);
  }
  CudaLink(const CudaLink&) = delete;
  CudaLink& operator=(const CudaLink&) = delete;

  ~CudaLink() override {
    shrink(0);
    cuda::free_addresses(arena_, reserved_);
  }

  char* arena() const override { return arena_; }
  int64_t granule() const override { return piece_; }

  int64_t resize(int64_t bytes) override {
    const cuda::DeviceScope scope(device_);
    shrink(bytes);
    while (mapped_ < std::min(bytes, reserved_) && cuda::map_memory(arena_ + mapped_, piece_, device_)) {
      mapped_ += piece_;
    }
    return mapped_;
  }

  bool pin(char* address, int64_t bytes) override {
    const cuda::DeviceScope scope(device_);
    return cuda::pin(address, bytes);
  }

  void unpin(char* address, int64_t) override {
    const cuda::DeviceScope scope(device_);
    cuda::unpin(address);
  }

  Event upload(char* to, const char* from, int64_t bytes) override {
    const cuda::DeviceScope scope(device_);
    cuda::upload(to, from, bytes, stream_);
    return record(stream_);
  }

  bool prepare_decoder() override { return decoder_->prepare(); }
  void set_staging(std::span<char> staging) override { decoder_->set_staging(staging); }

  Event decode(char* to, const Compressed& from) override {
    const cuda::DeviceScope scope(device_);
    decoder_->decode(to, from, stream_);
    return record(stream_);
  }

  Event move(char* to, const char* from, int64_t bytes) override {
    const cuda::DeviceScope scope(device_);
    cuda::copy(to, from, bytes, stream_);
    return record(stream_);
  }

  void download(char* to, const char* from, int64_t bytes, Stream queue) override {
    const cuda::DeviceScope scope(device_);
    cuda::download(to, from, bytes, static_cast<cuda::Stream>(queue));
    cuda::synchronize(static_cast<cuda::Stream>(queue));
  }

  Event mark(Stream queue) override {
    const cuda::DeviceScope scope(device_);
    return record(static_cast<cuda::Stream>(queue));
  }

  void delay_uploads(const Event& until) override { delay_queue(stream_, until); }

  void delay_queue(Stream queue, const Event& until) override {
    const cuda::DeviceScope scope(device_);
    if (until) event_of(until).block(static_cast<cuda::Stream>(queue));
  }

  void wait(const Event& mark) override {
    if (mark) event_of(mark).synchronize();
  }

 private:
  static Event record(cuda::Stream stream) {
    auto event = std::make_shared<cuda::Event>();
    event->record(stream);
    return event;
  }

  void shrink(int64_t bytes) noexcept {
    for (; mapped_ > bytes; mapped_ -= piece_) cuda::unmap_memory(arena_ + mapped_ - piece_, piece_);
  }

  int device_;
  int64_t piece_ = 0;
  int64_t reserved_ = 0;
  int64_t mapped_ = 0;
  cuda::Stream stream_ = nullptr;
  std::unique_ptr<CudaDecoder> decoder_;
  char* arena_ = nullptr;
};

}  // namespace

std::unique_ptr<Link> make_cuda_link(int device, int64_t most_bytes) {
  return std::make_unique<CudaLink>(device, most_bytes);
}

}  // namespace respool::stream

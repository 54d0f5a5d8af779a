#include "weights/reader.h"

#include <sys/mman.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <tuple>

namespace respool::weights {
namespace {

constexpr uint64_t kPieceAlignment = 64;  // a multiple of every element's size
constexpr uintptr_t kHugePage = 2 << 20;
constexpr std::chrono::milliseconds kLongestSilence{100};  // so that Ctrl-C is noticed while a slow disk works

struct Piece {
  const Transfer* transfer;
  uint64_t first;
  uint64_t bytes;
};

// Filling fresh memory costs more in page faults than in copying.
void prefer_huge_pages(char* address, uint64_t bytes) {
  const uintptr_t begin = (reinterpret_cast<uintptr_t>(address) + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (reinterpret_cast<uintptr_t>(address) + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
}

// In the order of the files, which is what read-ahead expects.
std::vector<Piece> cut(std::span<const Transfer> transfers, uint64_t room) {
  std::vector<Piece> pieces;
  for (const Transfer& transfer : transfers) {
    const uint64_t bytes = transfer.tensor->bytes;
    const ElementType& type = *transfer.tensor->type;
    const uint64_t step = type.kind == Kind::Blocks ? room - room % (type.bits / 8) : room;
    if (step == 0) throw std::invalid_argument("each thread's part of the ring must hold a block");
    if (transfer.address) prefer_huge_pages(transfer.address, bytes);
    for (uint64_t first = 0; first < bytes; first += step) {
      pieces.push_back({&transfer, first, std::min(step, bytes - first)});
    }
  }
  const auto place = [](const Piece& piece) {
    const StoredTensor& tensor = *piece.transfer->tensor;
    return std::tuple<const std::string&, uint64_t>(tensor.file->path(), tensor.offset + piece.first);
  };
  std::sort(pieces.begin(), pieces.end(), [&](const Piece& a, const Piece& b) { return place(a) < place(b); });
  return pieces;
}

// The pieces, and all else that the threads share.
class Queue {
 public:
  explicit Queue(std::vector<Piece> pieces) : pieces_(std::move(pieces)) {}

  void work(const std::stop_token& stop, char* slot) {
    std::unique_lock lock(mutex_);
    while (next_ < pieces_.size() && !failure_ && !stop.stop_requested()) {
      const Piece& piece = pieces_[next_++];
      lock.unlock();
      const std::exception_ptr failure = attempt(piece, slot);
      lock.lock();
      if (!failure) done_ += piece.bytes;
      if (!failure_) failure_ = failure;
      changed_.notify_one();
    }
  }

  // The bytes done, once they reach `goal` or some time has passed. Throws what a thread has thrown.
  uint64_t wait_for(uint64_t goal) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, kLongestSilence, [&] { return failure_ || done_ >= goal; });
    if (failure_) std::rethrow_exception(failure_);
    return done_;
  }

 private:
  static std::exception_ptr attempt(const Piece& piece, char* slot) {
    const Transfer& transfer = *piece.transfer;
    try {
      transfer.tensor->read(piece.first, piece.bytes, transfer.address ? transfer.address + piece.first : slot);
      if (!transfer.address) transfer.deliver(piece.first, {slot, piece.bytes});
      return nullptr;
    } catch (...) {
      return std::current_exception();
    }
  }

  const std::vector<Piece> pieces_;
  std::mutex mutex_;
  std::condition_variable changed_;
  size_t next_ = 0;
  uint64_t done_ = 0;
  std::exception_ptr failure_;
};

}  // namespace

void read_tensors(std::span<const Transfer> transfers, std::span<char> ring, int threads, const Progress& progress) {
  const uint64_t step = threads < 1 ? 0 : ring.size() / threads / kPieceAlignment * kPieceAlignment;
  if (step == 0) throw std::invalid_argument("reading needs a thread, and 64 bytes of ring for each");
  uint64_t total = 0;
  for (const Transfer& transfer : transfers) total += transfer.tensor->bytes;
  progress(0, total);
  if (total == 0) return;

  Queue queue(cut(transfers, step));
  std::vector<std::jthread> workers;  // which stop and join before the queue goes
  workers.reserve(threads);
  for (int i = 0; i < threads; ++i) {
    workers.emplace_back([&, i](const std::stop_token& stop) { queue.work(stop, ring.data() + i * step); });
  }
  for (uint64_t done = 0; done < total;) {
    done = queue.wait_for(std::min(total, done + total / 100 + 1));
    progress(done, total);
  }
}

}  // namespace respool::weights

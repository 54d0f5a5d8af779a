#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

namespace respool {

// Words of memory with the values that they had. If all still have them, the objects that they belong to have not
// changed, and that is found out without a branch on any object's kind. The first word that differs ends the check,
// so a pointer that is probed before its target keeps the check from reading freed memory.
class Probes {
 public:
  // The aligned words that cover these bytes.
  void add(const void* address, size_t bytes) {
    const auto* byte = static_cast<const char*>(address);
    const char* end = byte + bytes;
    for (byte -= reinterpret_cast<uintptr_t>(byte) % sizeof(uint64_t); byte < end; byte += sizeof(uint64_t)) {
      if (probes_.empty() || probes_.back().address != byte) probes_.push_back({byte, read(byte)});
    }
  }

  template <typename Field>
  void add(const Field& field) {
    add(&field, sizeof(Field));  // NOLINT(bugprone-sizeof-expression): a field may be a pointer
  }

  size_t size() const { return probes_.size(); }
  void clear() { probes_.clear(); }

  bool hold(size_t begin, size_t end) const {
    constexpr size_t kAhead = 48;
    for (size_t i = begin; i < end; ++i) {
      if (i + kAhead < probes_.size()) __builtin_prefetch(probes_[i + kAhead].address);
      if (read(probes_[i].address) != probes_[i].value) return false;
    }
    return true;
  }

 private:
  struct Probe {
    const char* address;
    uint64_t value;
  };

  static uint64_t read(const char* address) {
    uint64_t word = 0;
    std::memcpy(&word, address, sizeof(word));
    return word;
  }

  std::vector<Probe> probes_;
};

}  // namespace respool

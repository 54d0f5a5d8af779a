#pragma once

#include <string>
#include <utility>

namespace respool::weights {

// Owns a file descriptor, or none.
class Descriptor {
 public:
  Descriptor() = default;
  // Opens the path for reading. If that fails there is none, and errno says why.
  explicit Descriptor(const std::string& path);
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor();

  explicit operator bool() const { return number_ >= 0; }
  int number() const { return number_; }

  // A descriptor that can be held for long and leaves the program enough of its own, or none if the limits do not allow
  // that.
  Descriptor lasting() &&;

 private:
  int number_ = -1;
};

}  // namespace respool::weights

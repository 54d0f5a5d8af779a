#pragma once

#include <utility>

namespace respool {

// Sets a variable for a scope.
template <typename T>
class Scoped {
 public:
  Scoped(T& variable, std::type_identity_t<T> value) : variable_(variable), old_(std::exchange(variable, value)) {}
  Scoped(const Scoped&) = delete;
  Scoped& operator=(const Scoped&) = delete;
  ~Scoped() { variable_ = old_; }

 private:
  T& variable_;
  T old_;
};

}  // namespace respool

#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/DeviceType.h>
#include <c10/core/GradMode.h>
#include <c10/core/ScalarType.h>

#include <array>
#include <optional>

// ATen/autocast_mode.h declares these, but includes every operator and triples the compile time of a file.
namespace at::autocast {
TORCH_API Tensor cached_cast(c10::ScalarType to_type, const Tensor& arg, c10::DeviceType device_type);
TORCH_API int increment_nesting();
TORCH_API int decrement_nesting();
TORCH_API c10::ScalarType get_autocast_dtype(c10::DeviceType device_type);
TORCH_API void set_autocast_dtype(c10::DeviceType device_type, c10::ScalarType dtype);
TORCH_API bool is_autocast_cache_enabled();
TORCH_API void set_autocast_cache_enabled(bool enabled);
}  // namespace at::autocast

namespace respool {

inline constexpr std::array kAutocastDevices = {c10::kCPU, c10::kCUDA, c10::kXPU, c10::kMPS};

// Switches autocast's cache of weights' casts for a scope.
class AutocastCache {
 public:
  explicit AutocastCache(bool is_on) : was_on_(at::autocast::is_autocast_cache_enabled()) {
    at::autocast::set_autocast_cache_enabled(is_on);
  }
  AutocastCache(const AutocastCache&) = delete;
  AutocastCache& operator=(const AutocastCache&) = delete;
  ~AutocastCache() { at::autocast::set_autocast_cache_enabled(was_on_); }

 private:
  bool was_on_;
};

// Sets the type to which autocast casts on one kind of device, for a scope.
class AutocastType {
 public:
  AutocastType(c10::DeviceType device, c10::ScalarType type)
      : device_(device), old_(at::autocast::get_autocast_dtype(device)) {
    at::autocast::set_autocast_dtype(device, type);
  }
  AutocastType(const AutocastType&) = delete;
  AutocastType& operator=(const AutocastType&) = delete;
  ~AutocastType() { at::autocast::set_autocast_dtype(device_, old_); }

 private:
  c10::DeviceType device_;
  c10::ScalarType old_;
};

// Disables the cache around the model's own code, unless grad is on. The gradients of a weight that is used twice add
// up in another order without the cache.
inline std::optional<AutocastCache> no_autocast_cache_without_grad() {
  if (c10::GradMode::is_enabled()) return std::nullopt;
  return std::optional<AutocastCache>(std::in_place, false);
}

}  // namespace respool

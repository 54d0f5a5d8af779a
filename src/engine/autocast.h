#pragma once

#include <c10/core/DeviceType.h>
#include <c10/core/GradMode.h>
#include <c10/core/ScalarType.h>

#include <array>
#include <optional>

// ATen/autocast_mode.h declares these, but includes every operator and triples the compile time of a file.
namespace at::autocast {
TORCH_API c10::ScalarType get_autocast_dtype(c10::DeviceType device_type);
TORCH_API void set_autocast_dtype(c10::DeviceType device_type, c10::ScalarType dtype);
TORCH_API bool is_autocast_cache_enabled();
TORCH_API void set_autocast_cache_enabled(bool enabled);
}  // namespace at::autocast

namespace respool {

inline constexpr std::array kAutocastDevices = {c10::kCPU, c10::kCUDA, c10::kXPU, c10::kMPS};

// Autocast keeps the casts of weights between calls. A tape must make its own, from the weights as they are now.
class NoAutocastCache {
 public:
  NoAutocastCache() : was_enabled_(at::autocast::is_autocast_cache_enabled()) {
    at::autocast::set_autocast_cache_enabled(false);
  }
  NoAutocastCache(const NoAutocastCache&) = delete;
  NoAutocastCache& operator=(const NoAutocastCache&) = delete;
  ~NoAutocastCache() { at::autocast::set_autocast_cache_enabled(was_enabled_); }

 private:
  bool was_enabled_;
};

// For the model's own code. The gradients of a weight that is used twice add up in another order without the cache.
inline std::optional<NoAutocastCache> no_autocast_cache_without_grad() {
  if (c10::GradMode::is_enabled()) return std::nullopt;
  return std::optional<NoAutocastCache>(std::in_place);
}

}  // namespace respool

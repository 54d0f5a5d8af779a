#pragma once

#include <ATen/Context.h>
#include <c10/core/DispatchKey.h>
#include <c10/core/StorageImpl.h>

#include <array>
#include <cstdint>
#include <vector>

#include "cuda/library.h"

// Everything that differs between the supported versions of torch.
namespace respool::compat {

// The recorder's dispatch key. Torch reserves it for an outside library and registers nothing on it in any supported
// version, which does not hold for `Fake`. It sits above autocast and autograd.
inline constexpr c10::DispatchKey kRecorderKey = c10::DispatchKey::DeferredInit;

// Kernels switch this key on and off as they please, and a mock run has none. Newer versions lack it.
template <typename Key = c10::DispatchKey>
c10::DispatchKeySet without_names(c10::DispatchKeySet keys) {
  if constexpr (requires { Key::Named; }) return keys.remove(Key::Named);
  return keys;
}

// The switches for FlashAttention 3 and 4. One that this version lacks reads as off.
using FlashVersions = std::array<bool, 2>;

template <typename Context>
FlashVersions flash_versions(Context& context) {
  FlashVersions is_on{};
  if constexpr (requires { context.userEnabledFA3SDP(); }) is_on[0] = context.userEnabledFA3SDP();
  if constexpr (requires { context.userEnabledFA4SDP(); }) is_on[1] = context.userEnabledFA4SDP();
  return is_on;
}

template <typename Context>
void set_flash_versions(Context& context, [[maybe_unused]] FlashVersions is_on) {
  if constexpr (requires { context.setSDPUseFA3(true); }) context.setSDPUseFA3(is_on[0]);
  if constexpr (requires { context.setSDPUseFA4(true); }) context.setSDPUseFA4(is_on[1]);
}

// Appends the settings that only newer versions have and that can change an op's result.
template <typename Context>
void append_newer_settings(Context& context, std::vector<int64_t>& key) {
  for (const bool is_on : flash_versions(context)) key.push_back(is_on);
  if constexpr (requires { context.allowNativeAot(); }) key.push_back(context.allowNativeAot());
  if constexpr (requires { context.preferCublasltGroupedGemm(); }) key.push_back(context.preferCublasltGroupedGemm());
  if constexpr (requires { context.cudnnDepthwiseKernel(); }) {
    key.push_back(static_cast<int64_t>(context.cudnnDepthwiseKernel()));
  }
}

// The driver's handle of a CUDA stream. Torch 2.10 tells it only through its CUDA library, which the engine does not
// link. A `CUDAStream` there holds nothing but the stream.
template <typename Stream>
void* cuda_handle(const Stream& stream) {
  if constexpr (requires { stream.native_handle(); }) {
    return stream.native_handle();
  } else {
    static const auto handle_of = [] {
      void* (*method)(const Stream*) = nullptr;
      cuda::Library("libc10_cuda.so", "libc10_cuda.so").bind(method, "_ZNK3c104cuda10CUDAStream6streamEv");
      return method;
    }();
    return handle_of(&stream);
  }
}

// An explicit instantiation may name a private member.
bool c10::StorageImpl::*access_error_flag();
template <bool c10::StorageImpl::*kFlag>
struct AccessErrorFlag {
  friend bool c10::StorageImpl::*access_error_flag() { return kFlag; }
};

// Undoes `release_data_and_set_meta_custom_data_ptr_error_msg_`, for which older versions have no method.
template <typename Storage>
void clear_access_error(Storage& storage) {
  if constexpr (requires { storage.clear_data_ptr_access_error_msg_(); }) {
    storage.clear_data_ptr_access_error_msg_();
  } else {
    storage.*access_error_flag() = false;
  }
}

}  // namespace respool::compat

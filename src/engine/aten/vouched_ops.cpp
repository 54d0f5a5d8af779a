#include "engine/aten/vouched_ops.h"

#include <atomic>

#include "base/names.h"

namespace respool {
namespace {

// The list only grows, so that a recording on any thread, or in a forked child, reads it without a lock.
struct VouchedName {
  std::string name;
  const VouchedName* next;
};

std::atomic<const VouchedName*> vouched_names = nullptr;

bool is_known_operator(std::string_view name) {
  return name.starts_with("respool_steps::") ||
         is_one_of(name, {"torchvision::nms", "torchvision::roi_align", "torchvision::roi_pool",
                          "torchvision::ps_roi_align", "torchvision::ps_roi_pool", "torchvision::deform_conv2d",
                          "bitsandbytes::gemm_4bit", "bitsandbytes::gemv_4bit", "bitsandbytes::dequantize_4bit",
                          "bitsandbytes::dequantize_blockwise", "bitsandbytes::int8_linear_matmul",
                          "bitsandbytes::int8_mm_dequant", "bitsandbytes::int8_vectorwise_quant"});
}

}  // namespace

bool is_vouched(std::string_view name) {
  for (const VouchedName* each = vouched_names; each; each = each->next) {
    if (each->name == name) return true;
  }
  return is_known_operator(name);
}

void vouch_for(std::string name) {
  if (is_vouched(name)) return;
  auto* added = new VouchedName{std::move(name), vouched_names};
  while (!vouched_names.compare_exchange_weak(added->next, added)) {
  }
}

}  // namespace respool

#include "report/readers/torch_categories.h"

#include <utility>

namespace respool::report {

Category category_named(std::string_view name) {
  using enum Category::Kind;
  // CUDA's runtime proves no GPU: the profiler calls it in a CPU run too.
  static constexpr std::pair<std::string_view, Category> kCategories[] = {
      {"cpu_op", {Op}},
      {"python_function", {Python}},
      {"cuda_runtime", {Call}},
      {"kernel", {Kernel}},
      {"cuda_driver", {Call}},
      {"gpu_memcpy", {Copy}},
      {"gpu_memset", {Copy}},
      {"user_annotation", {Annotation}},
      {"gpu_user_annotation", {Idle}},
      {"cuda_profiler_range", {Counters, "GPU"}},
      {"cuda_sync", {Idle}},
      {"cuda_event", {Idle}},
      {"overhead", {Idle}},
      {"external_correlation", {Idle}},
      {"cpu_instant_event", {Idle}},
      {"Trace", {Idle}},
      // The names of torch 1.x.
      {"Operator", {Op}},
      {"Runtime", {Call}},
      {"Kernel", {Kernel}},
      {"Memcpy", {Copy}},
      {"Memset", {Copy}},
      // All but MTIA use the categories above for their kernels and copies.
      {"xpu_runtime", {Call, "XPU"}},
      {"xpu_driver", {Idle, "XPU"}},
      {"xpu_sync", {Idle, "XPU"}},
      {"mtia_runtime", {Call, "MTIA"}},
      {"mtia_ccp_events", {Command, "MTIA"}},
      {"mtia_insight", {Unread, "MTIA"}},
      {"hpu_op", {Unread, "HPU"}},  // the host's calls and the device's other engines, with nothing to tell them apart
      {"glow_runtime", {Unread, "accelerator"}},
      {"privateuse1_runtime", {Call, "accelerator"}},
      {"privateuse1_driver", {Call, "accelerator"}},
  };
  for (const auto& [known, category] : kCategories) {
    if (known == name) return category;
  }
  return {};
}

}  // namespace respool::report

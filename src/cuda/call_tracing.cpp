#include "cuda/call_tracing.h"

#include <cstdint>
#include <string_view>

#include "cuda/library.h"

namespace respool::cuda {
namespace {

struct CallDomain {
  int number;
  int activity;
  const char* control;
};
constexpr CallDomain kCallDomains[] = {{1, 4, "cuptiActivityEnableDriverApi"}, {2, 5, "cuptiActivityEnableRuntimeApi"}};

bool starts_work(std::string_view call) {
  const auto has = [&](std::string_view word) { return call.find(word) != std::string_view::npos; };
  return has("Launch") || has("Memcpy") || has("Memset");
}

void stop_tracing(bool spares_launches) {
  try {
    const Library torch("libtorch_cpu.so", "libtorch_cpu.so");  // a search from it finds the CUPTI that it links
    int (*name_of)(int, uint32_t, const char**) = nullptr;
    torch.bind(name_of, "cuptiGetCallbackName");
    int (*disable)(int) = nullptr;
    torch.bind(disable, "cuptiActivityDisable");
    for (const CallDomain& domain : kCallDomains) {
      if (!spares_launches) disable(domain.activity);  // which leaves the cost of each call
      int (*enable)(uint32_t, uint8_t) = nullptr;
      torch.bind(enable, domain.control);
      const char* name = nullptr;
      for (uint32_t call = 1; name_of(domain.number, call, &name) == 0; ++call) {
        if (!spares_launches || !starts_work(name)) enable(call, 0);
      }
    }
  } catch (const Error&) {
    // The profile is only slower.
  }
}

}  // namespace

void trace_only_launches() { stop_tracing(true); }

void trace_no_calls() { stop_tracing(false); }

}  // namespace respool::cuda

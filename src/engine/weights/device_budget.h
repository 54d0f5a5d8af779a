#pragma once

#include <c10/core/Device.h>

#include "stream/budget.h"

namespace respool {

// What only tests change.
struct TestSettings {
  stream::LinkFaults faults;  // on the CPU
  bool reads_driver = true;   // the driver's figures are of no use while other tests share the GPU
  bool seals_cpu = false;     // the CPU's weights are sealed and written back, as a GPU's are
};

// A budget on one of torch's devices. It lives as long as any of its weights.
class DeviceBudget {
 public:
  // The device is the CPU or a CUDA device with its index.
  DeviceBudget(c10::Device device, int64_t bytes, stream::HostTerms host, const TestSettings& settings);

  c10::Device device() const { return device_; }
  bool seals_cpu() const { return seals_cpu_; }
  stream::Budget& budget() { return budget_; }
  stream::Pager& pager() { return budget_.pager(); }

  // This thread's stream. Throws if it is being captured, since a graph would keep a weight's address.
  stream::Stream queue() const;

 private:
  c10::Device device_;
  bool seals_cpu_;
  stream::Budget budget_;
};

}  // namespace respool

#pragma once

#include <cstdint>
#include <string_view>

namespace respool::report {

// What the events of one category of a torch.profiler trace stand for.
struct Category {
  enum class Kind : uint8_t {
    Op,
    Annotation,
    Python,
    Kernel,
    Copy,
    Command,   // of an MTIA stream: a program, a transfer or a wait
    Call,      // of a device's runtime
    Counters,  // a kernel under CUPTI's range profiler, whose start and duration are made up
    Idle,      // no work, or a copy of what other events say
    Unread,
  };
  Kind kind = Kind::Unread;
  std::string_view device;  // the kind of accelerator that such an event proves to be in use
};

Category category_named(std::string_view name);

}  // namespace respool::report

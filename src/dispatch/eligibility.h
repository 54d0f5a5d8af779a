#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "tape/dtype.h"

// Which implementations of a named kernel may take a call. All such rules are here.
namespace respool {

// From the strongest claim to the weakest. A kernel of one class may run wherever a later one is asked for.
enum class Precision : uint8_t { Exact, Strict, Fast };

// One bit for each DType.
using DTypeSet = uint32_t;
constexpr DTypeSet bit_of(DType dtype) { return DTypeSet{1} << static_cast<int>(dtype); }
inline constexpr DTypeSet kAllDTypes = ~DTypeSet{0};

struct Processor {
  enum class Kind : uint8_t { Cpu, Cuda, Hip, Other };
  Kind kind = Kind::Cpu;
  int capability = 0;  // of a CUDA device: 86 for 8.6

  bool operator==(const Processor&) const = default;
};

// What an implementation says of itself.
struct Contract {
  Precision precision = Precision::Exact;
  DTypeSet dtypes = kAllDTypes;
  std::optional<int> capability;  // the lowest that it runs on; one that states it does not run on the CPU
  bool hip = false;
  std::vector<int> approximate_on;  // the capabilities on which it rounds differently
};

// What a call brings.
struct Demand {
  Processor processor;
  DTypeSet dtypes = 0;  // of all its tensors
  bool needs_grad = false;
  bool intercepted = false;  // a tensor subclass, a mode or a transform expects to see ATen's ops
};

// The class in which an implementation can take the call, or nothing if it cannot.
std::optional<Precision> eligible_as(const Contract& contract, const Demand& demand);

}  // namespace respool

#include "dispatch/eligibility.h"

#include <algorithm>

namespace respool {
namespace {

constexpr int kLowestCapability = 75;
constexpr int kLowestForBFloat16 = 80;

bool runs_on(const Contract& contract, const Demand& demand) {
  switch (demand.processor.kind) {
    case Processor::Kind::Cpu:
      return !contract.capability;
    case Processor::Kind::Cuda: {
      const int floor = demand.dtypes & bit_of(DType::BF16) ? kLowestForBFloat16 : kLowestCapability;
      return demand.processor.capability >= std::max(floor, contract.capability.value_or(0));
    }
    case Processor::Kind::Hip:
      return contract.hip;  // AMD's version numbers do not compare with NVIDIA's
    default:
      return false;
  }
}

}  // namespace

std::optional<Precision> eligible_as(const Contract& contract, const Demand& demand) {
  if (demand.needs_grad || demand.intercepted || (demand.dtypes & ~contract.dtypes) || !runs_on(contract, demand)) {
    return std::nullopt;
  }
  const bool rounds_differently = demand.processor.kind == Processor::Kind::Cuda &&
                                  std::ranges::count(contract.approximate_on, demand.processor.capability) > 0;
  return rounds_differently ? Precision::Fast : contract.precision;
}

}  // namespace respool

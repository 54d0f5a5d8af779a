#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include <algorithm>
#include <optional>

// An op as a RecordFunction callback is shown it.
namespace respool {

// Nothing for a span without a schema, such as an autograd.Function's.
inline std::optional<c10::OperatorHandle> operator_observed(const at::RecordFunction& function) {
  const std::optional<c10::OperatorName> name = function.operator_name();
  return name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
}

// The op's `count` arguments or results: a boxed call shows its whole stack.
inline c10::ArrayRef<c10::IValue> top_of(c10::ArrayRef<c10::IValue> stack, size_t count) {
  return stack.slice(stack.size() - std::min(count, stack.size()));
}

}  // namespace respool

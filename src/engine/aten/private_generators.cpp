#include "engine/aten/private_generators.h"

#include <ATen/Context.h>
#include <ATen/ops/_fused_dropout.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <mutex>

#include "engine/aten/op_rules.h"
#include "engine/aten/tensors.h"

namespace respool {
namespace {

thread_local PrivateGenerators* drawing = nullptr;

}  // namespace

at::Tensor state_of(at::Generator generator) {
  const std::lock_guard lock(generator.mutex());
  return generator.get_state();
}

PrivateGenerators::PrivateGenerators(std::span<const at::Generator> shared) {
  for (at::Generator generator : shared) {
    const std::lock_guard lock(generator.mutex());
    copies_.push_back({generator, generator.clone(), generator.get_state()});
  }
}

void PrivateGenerators::rewind() {
  for (Copy& copy : copies_) copy.own.set_state(copy.start);
}

bool PrivateGenerators::draw(c10::function_ref<bool()> op) {
  const auto leave = c10::make_scope_exit([outer = std::exchange(drawing, this)] { drawing = outer; });
  return op();
}

PrivateGenerators* PrivateGenerators::current() { return drawing; }

at::Generator PrivateGenerators::copy_of(const at::Generator& generator) const {
  const auto found =
      std::ranges::find_if(copies_, [&](const Copy& c) { return c.shared == generator || c.own == generator; });
  TORCH_CHECK(found != copies_.end(), "an op draws from a generator that it was not given");
  return found->own;
}

// `native_dropout` takes no generator on CUDA. `_fused_dropout` does, and launches the same kernel.
void PrivateGenerators::run_cuda_dropout(torch::jit::Stack& stack) const {
  const auto arguments = torch::jit::last(stack, 3);
  const at::Tensor input = arguments[0].toTensor();
  const auto [output, mask] = at::_fused_dropout(input, 1 - arguments[1].toDouble(),
                                                 copy_of(at::globalContext().defaultGenerator(input.device())));
  torch::jit::drop(stack, 3);
  torch::jit::push(stack, output, mask.view(at::kBool));
}

void PrivateGenerators::redispatch(const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                                   torch::jit::Stack& stack) {
  const size_t count = handle.schema().arguments().size();
  const std::span arguments = std::span(stack).last(count);
  const auto tensor = std::ranges::find_if(
      arguments, [](const c10::IValue& value) { return value.isTensor() && value.toTensor().defined(); });
  if (const std::optional<int> position = handle.schema().argumentIndexWithName("generator")) {
    c10::IValue& given = arguments[*position];
    if (given.isGenerator() && given.toGenerator().defined()) {
      given = copy_of(given.toGenerator());
    } else if (tensor != arguments.end()) {  // a factory leaves the drawing to an op that fills its tensor
      given = copy_of(at::globalContext().defaultGenerator(tensor->toTensor().device()));
    }
  } else if (handle.hasTag(at::Tag::nondeterministic_seeded) && !keys.has(c10::DispatchKey::CPU) &&
             has_device_kernel(handle, keys)) {
    TORCH_CHECK(base_name(handle) == "native_dropout" && keys.has(c10::DispatchKey::CUDA), base_name(handle),
                " can only draw from the default generator, so it cannot be verified");
    const bool drops = (arguments[2].isNone() || arguments[2].toBool()) && arguments[1].toDouble() != 1;
    if (drops) return run_cuda_dropout(stack);
  }
  handle.redispatchBoxed(keys, &stack);
}

bool PrivateGenerators::match_shared() const {
  return std::ranges::all_of(copies_, [](const Copy& c) { return same_bits(state_of(c.shared), state_of(c.own)); });
}

}  // namespace respool

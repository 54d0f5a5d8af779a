#include "engine/aten/aten_call.h"

#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

#include "base/hash.h"
#include "engine/aten/compat.h"
#include "engine/aten/errors.h"
#include "engine/aten/private_generators.h"
#include "engine/aten/tensors.h"

namespace respool {
namespace {

bool same_values(c10::ArrayRef<c10::IValue> a, c10::ArrayRef<c10::IValue> b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), same_value);
}

// Only numbers count, since only those differ among thousands of calls.
void mix_numbers(size_t& hash, c10::ArrayRef<c10::IValue> values) {
  for (const c10::IValue& value : values) {
    if (value.isInt()) mix(hash, value.toInt());
    if (value.isDouble()) mix(hash, value.toDouble());
    if (value.isComplexDouble()) mix(hash, value.toComplexDouble().real(), value.toComplexDouble().imag());
    if (value.isList()) mix_numbers(hash, value.toListRef());
    if (!value.isTensor()) continue;
    const at::Tensor& number = value.toTensor();  // the others are holes
    if (!number.defined() || unsupported_kind(number) || !number.is_cpu()) continue;
    mix(hash, std::string_view(static_cast<const char*>(number.const_data_ptr()), number.nbytes()));
  }
}

c10::IValue fill(const AtenCall::Hole& hole, c10::ArrayRef<at::Tensor> tensors) {
  if (hole.shape == AtenCall::Hole::Shape::Tensor) return tensors[hole.args[0]];
  if (hole.shape == AtenCall::Hole::Shape::List) {
    c10::List<at::Tensor> list;
    for (int arg : hole.args) list.push_back(arg < 0 ? at::Tensor() : tensors[arg]);
    return list;
  }
  c10::List<std::optional<at::Tensor>> list;
  for (int arg : hole.args) list.push_back(arg < 0 ? std::nullopt : std::optional(tensors[arg]));
  return list;
}

}  // namespace

OpMode OpMode::current() {
  const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  const c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
  OpMode mode{keys.included_, keys.excluded_, autograd.get_inference_mode(), autograd.get_grad_mode()};
  std::transform(kAutocastDevices.begin(), kAutocastDevices.end(), mode.autocast_types.begin(),
                 at::autocast::get_autocast_dtype);
  return mode;
}

OpMode OpMode::of_kernel() {
  OpMode mode = current();
  mode.included = mode.included.remove(compat::kRecorderKey);
  mode.excluded = compat::without_names(mode.excluded.remove(compat::kRecorderKey)) |
                  c10::autograd_dispatch_keyset_with_ADInplaceOrView;
  return mode;
}

void OpMode::enter() const {
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  keys.included_ = included;
  keys.excluded_ = excluded;
  c10::impl::_force_tls_local_dispatch_key_set(keys);
  c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
  autograd.set_inference_mode(inference);
  autograd.set_grad_mode(grad);
  for (size_t i = 0; i < kAutocastDevices.size(); ++i) {
    at::autocast::set_autocast_dtype(kAutocastDevices[i], autocast_types[i]);
  }
}

bool AtenCall::same_as(const Call& other) const {
  const auto& that = static_cast<const AtenCall&>(other);
  return handle == that.handle && mode == that.mode && holes == that.holes && requires_grad == that.requires_grad &&
         same_values(arguments, that.arguments) && same_values(values, that.values) &&
         same_value(contents, that.contents) && algorithm == that.algorithm;
}

size_t AtenCall::hash() const {
  size_t hash = 0;
  mix_numbers(hash, arguments);
  return hash;
}

const AtenCall::Hole* AtenCall::hole_at(size_t position) const {
  const auto found =
      std::find_if(holes.begin(), holes.end(), [&](const Hole& hole) { return hole.position == position; });
  return found == holes.end() ? nullptr : &*found;
}

torch::jit::Stack AtenCall::invoke(c10::function_ref<at::Tensor(int)> tensor) const {
  const auto leave = c10::make_scope_exit([outer = OpMode::current()] { outer.enter(); });
  mode.enter();
  if (PrivateGenerators::current()) c10::impl::tls_set_dispatch_key_included(compat::kRecorderKey, true);
  c10::SmallVector<at::Tensor, 8> tensors;
  for (size_t arg = 0; arg < requires_grad.size(); ++arg) {
    tensors.push_back(tensor(static_cast<int>(arg)));
    if (requires_grad[arg]) tensors.back().unsafeGetTensorImpl()->set_requires_grad(true);
  }
  torch::jit::Stack stack = arguments;
  for (const Hole& hole : holes) stack[hole.position] = fill(hole, tensors);
  if (algorithm) return {algorithm->run(stack)};
  try {
    handle.callBoxed(stack);
  } catch (const c10::Error&) {
    throw;
  } catch (const std::exception&) {
    if (translate_op_error) translate_op_error();
    throw;
  }
  return stack;
}

Op with_algorithm(Op op, Algorithm algorithm) {
  auto call = std::make_shared<AtenCall>(aten_call(op));
  call->algorithm = std::make_shared<Algorithm>(std::move(algorithm));
  call->values.clear();
  op.call = std::move(call);
  op.results.resize(1);
  return op;
}

bool same_value(const c10::IValue& a, const c10::IValue& b) {
  if (a.isTensor() && b.isTensor()) {
    const at::Tensor& x = a.toTensor();
    const at::Tensor& y = b.toTensor();
    return x.defined() && y.defined() ? same_bits(x, y) : x.defined() == y.defined();
  }
  if (a.isDouble() && b.isDouble()) return same_double(a.toDouble(), b.toDouble());
  if (a.isComplexDouble() && b.isComplexDouble()) {
    const c10::complex<double> x = a.toComplexDouble();
    const c10::complex<double> y = b.toComplexDouble();
    return same_double(x.real(), y.real()) && same_double(x.imag(), y.imag());
  }
  if (a.isList() && b.isList()) return same_values(a.toListRef(), b.toListRef());
  if (a.isGenerator() && b.isGenerator()) return a.toGenerator() == b.toGenerator();
  return !a.isTensor() && !b.isTensor() && a.isInt() == b.isInt() && a == b;
}

void split_results(c10::ArrayRef<c10::IValue> results, c10::SmallVectorImpl<at::Tensor>& tensors,
                   torch::jit::Stack& values) {
  for (const c10::IValue& result : results) {
    if (result.isTensor()) {
      tensors.push_back(result.toTensor());
    } else if (result.isTensorList()) {
      split_results(result.toListRef(), tensors, values);
    } else {
      values.push_back(result);
    }
  }
}

}  // namespace respool

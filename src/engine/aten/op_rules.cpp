#include "engine/aten/op_rules.h"

#include <algorithm>
#include <sstream>

#include "base/names.h"
#include "engine/aten/collectives.h"

namespace respool {
namespace {

bool has_flag(const c10::IValue* value, bool wanted) { return value && value->isBool() && value->toBool() == wanted; }

// Attention and RNN ops are tagged as random for the sake of their dropout.
bool draws_numbers(const AtenCall& call) {
  if (!call.handle.hasTag(at::Tag::nondeterministic_seeded)) return false;
  for (const char* name : {"dropout_p", "dropout"}) {
    const c10::IValue* rate = argument(call.handle, call.arguments, name);
    if (rate && rate->isDouble() && rate->toDouble() == 0) return false;
  }
  return true;
}

bool indexes_by_mask(const Op& op) {
  for (const AtenCall::Hole& hole : aten_call(op).holes) {
    if (hole.shape != AtenCall::Hole::Shape::OptionalList) continue;
    for (int arg : hole.args) {
      if (arg >= 0 && (op.args[arg].dtype == DType::Bool || op.args[arg].dtype == DType::U8)) return true;
    }
  }
  return false;
}

}  // namespace

bool is_of_aten(const c10::OperatorHandle& handle) { return handle.operator_name().name.starts_with("aten::"); }

std::string_view base_name(const c10::OperatorHandle& handle) {
  const std::string_view name = handle.operator_name().name;
  return is_of_aten(handle) ? name.substr(name.find("::") + 2) : name;
}

const c10::IValue* argument(const c10::OperatorHandle& handle, c10::ArrayRef<c10::IValue> arguments,
                            std::string_view name) {
  const std::optional<int> position = handle.schema().argumentIndexWithName(name);
  return position ? &arguments[*position] : nullptr;
}

bool has_device_kernel(const c10::OperatorHandle& handle, c10::DispatchKeySet keys) {
  return keys.has(c10::DispatchKey::Dense) && handle.hasKernelForDispatchKey(c10::toRuntimePerBackendFunctionalityKey(
                                                  c10::DispatchKey::Dense, keys.highestBackendKey()));
}

bool has_autocast_kernel(const c10::OperatorHandle& handle, c10::DispatchKeySet keys) {
  const c10::DispatchKeySet autocast = keys & c10::autocast_dispatch_keyset;
  for (const c10::DispatchKey key : autocast) {
    if (handle.hasKernelForDispatchKey(key)) return true;
  }
  return false;
}

bool decomposes(const c10::OperatorHandle& handle, c10::DispatchKeySet keys) {
  if (has_autocast_kernel(handle, keys)) return true;
  if (!handle.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) return false;
  // On the CPU this one runs a kernel of its own.
  if (base_name(handle) == "max_pool1d" && keys.has(c10::DispatchKey::CPU)) return false;
  return !has_device_kernel(handle, keys);
}

// The dispatcher says this only in its listing, which has a line for each kernel and where it was registered.
bool has_only_python_kernels(const c10::OperatorHandle& handle) {
  if (is_of_aten(handle)) return false;
  std::istringstream listing(handle.dumpState());
  for (std::string line; std::getline(listing, line);) {
    const size_t end = line.find(" :: ");
    if (end != std::string::npos && line.rfind(".py:", end) == std::string::npos) return false;
  }
  return true;
}

bool reads_values_unseen(const c10::OperatorHandle& handle) {
  const std::string_view name = base_name(handle);
  const std::string& overload = handle.operator_name().overload_name;
  return (name == "tensor_split" && overload == "tensor_indices_or_sections") ||
         (is_one_of(name, {"lstm", "gru", "rnn_tanh", "rnn_relu"}) && overload == "data") ||
         (name == "ctc_loss" && overload == "Tensor") ||
         is_one_of(name, {"_pad_packed_sequence", "_reshape_from_tensor", "_rowwise_prune", "_saturate_weight_to_fp16",
                          "choose_qparams_optimized"}) ||
         starts_with_one_of(name, {"_sobol_engine_", "fbgemm_", "quantized_", "_wrapped_"});
}

bool only_allocates(const c10::OperatorHandle& handle) {
  return is_one_of(base_name(handle),
                   {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"});
}

bool writes_argument(const c10::OperatorHandle& handle, c10::ArrayRef<c10::IValue> arguments, size_t position) {
  const c10::Argument& declared = handle.schema().arguments()[position];
  if (handle.hasTag(at::Tag::inplace_view)) return false;  // only sizes and strides change
  if (declared.alias_info() && declared.alias_info()->isWrite()) return true;
  // The batch norms update their statistics without saying so.
  return is_one_of(declared.name(), {"running_mean", "running_var"}) &&
         !has_flag(argument(handle, arguments, "training"), false) && !base_name(handle).ends_with("no_training");
}

bool resizes_by_values(const Op& op) {
  const c10::OperatorHandle& handle = aten_call(op).handle;
  if (std::ranges::none_of(handle.schema().arguments(), &c10::Argument::is_out)) return false;
  if (base_name(handle) == "index") return indexes_by_mask(op);
  // Most `out=` forms lack the tag that their plain form has.
  const auto is_tagged = [&](const char* overload) {
    const auto plain = c10::Dispatcher::singleton().findSchema({handle.operator_name().name, overload});
    return plain && plain->hasTag(at::Tag::dynamic_output_shape);
  };
  return handle.hasTag(at::Tag::dynamic_output_shape) || is_tagged("") || is_tagged("Tensor");
}

Traits traits_of(const Op& op) {
  const AtenCall& call = aten_call(op);
  const c10::OperatorHandle& handle = call.handle;
  if (is_collective(handle)) return {.may_raise = true, .syncs = true, .collective = true};
  // Its results' shapes may depend on values.
  if (!is_of_aten(handle)) return {.host_read = true, .may_raise = true, .foreign = true};
  const std::string_view name = base_name(handle);
  const auto takes = [&](const char* parameter) { return argument(handle, call.arguments, parameter) != nullptr; };
  const bool masked = indexes_by_mask(op);
  const bool returns_nothing = handle.schema().returns().empty() && op.written.empty();
  const bool divides_integers =
      starts_with_one_of(name, {"div", "floor_divide", "remainder", "fmod"}) &&
      std::none_of(op.args.begin(), op.args.end(), [](const View& v) { return is_float(v.dtype); });
  const bool solves =
      starts_with_one_of(name, {"linalg_", "_linalg_", "cholesky", "_cholesky", "lu_", "triangular_solve"}) &&
      name != "linalg_vector_norm";
  // The value may not fit the type, and the source may be too short.
  const bool fills_from_tensor = starts_with_one_of(name, {"masked_fill", "masked_scatter"}) && op.args.size() > 2;

  Traits traits;
  traits.random = draws_numbers(call);
  traits.host_read = (!call.values.empty() && op.results.empty()) ||
                     (handle.hasTag(at::Tag::dynamic_output_shape) && (name != "index" || masked)) ||
                     name == "_pack_padded_sequence";
  traits.may_raise = traits.random || returns_nothing || divides_integers || solves || takes("index") ||
                     takes("indices") || takes("target") || takes("sorter") || takes("offsets") ||
                     takes("zero_point") || takes("lengths") || fills_from_tensor ||
                     is_one_of(name, {"histc", "histogram", "_histogramdd_bin_edges"});
  traits.syncs = masked || solves || handle.hasTag(at::Tag::cudagraph_unsafe) ||
                 has_flag(argument(handle, call.arguments, "accumulate"), true) ||
                 is_one_of(name, {"_cudnn_rnn", "_grouped_mm", "histc", "isin", "_print"});
  traits.pointwise = handle.hasTag(at::Tag::pointwise);
  return traits;
}

}  // namespace respool

#pragma once

#include <string>
#include <string_view>

#include "engine/aten/aten_call.h"

// What respool knows about ATen's operators beyond their schemas.
namespace respool {

// "add" for aten::add.Tensor. Any other operator keeps its namespace, so that no rule takes it for ATen's.
std::string_view base_name(const c10::OperatorHandle& handle);

// The argument that the schema gives this name, or null.
const c10::IValue* argument(const c10::OperatorHandle& handle, c10::ArrayRef<c10::IValue> arguments,
                            std::string_view name);

bool is_of_aten(const c10::OperatorHandle& handle);

// True if the op has a kernel of its own for the device of these keys.
bool has_device_kernel(const c10::OperatorHandle& handle, c10::DispatchKeySet keys);

// True if autocast would cast the op's arguments, and then call the op again with autocast off.
bool has_autocast_kernel(const c10::OperatorHandle& handle, c10::DispatchKeySet keys);

// True if the op only calls other ops, which are then recorded in its place.
bool decomposes(const c10::OperatorHandle& handle, c10::DispatchKeySet keys);

// True for an operator from outside ATen whose kernels are all Python functions.
bool has_only_python_kernels(const c10::OperatorHandle& handle);

// True if the op reads a tensor's values, to decide what it calls or for a kernel of its own, where the dispatcher
// cannot see it.
bool reads_values_unseen(const c10::OperatorHandle& handle);

// True if the op only allocates. A plan allocates a buffer when it is first used.
bool only_allocates(const c10::OperatorHandle& handle);

bool writes_argument(const c10::OperatorHandle& handle, c10::ArrayRef<c10::IValue> arguments, size_t position);

// True if the op gives an `out=` argument a shape that depends on values. The op's call must be filled in.
bool resizes_by_values(const Op& op);

// The op's call and results must be filled in.
Traits traits_of(const Op& op);

}  // namespace respool

#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "weights/assignment.h"
#include "weights/reader.h"

// How one stored tensor's bytes become the values of one of torch's.
namespace respool {

// Throws if torch has none.
c10::ScalarType type_of(const weights::StoredTensor& tensor);
c10::ScalarType type_of(const weights::Source& source);
weights::ElementType element_type_of(c10::ScalarType type);

// The stream of this thread, for which the allocator has handed out the tensor's memory.
std::optional<c10::Stream> stream_for(const at::Tensor& tensor);

// Whether the tensor takes the stored bytes as they are.
bool is_laid_out_as(const weights::Source& source, const at::Tensor& tensor);

weights::Transfer transfer_to(const weights::Source& source, const at::Tensor& to);

}  // namespace respool

#pragma once

#include <ATen/core/Tensor.h>

#include "engine/aten/recording.h"

// Autocast keeps its cast of a weight until the outermost autocast block ends, and uses it even if the weight has
// been edited since. Where that block is the caller's, a plan takes those casts from the same cache, as further inputs.
namespace respool {

// True if a cast that autocast caches now would still be there after the call.
bool autocast_cache_outlives_call();

// Autocast's cached cast of a tensor, made now if need be. Undefined if autocast does not cache this one.
at::Tensor cached_cast_of(const at::Tensor& tensor, c10::ScalarType type);

// Renumbers the buffers so that the casts follow the call's own inputs.
Recording with_casts_as_inputs(Recording recording);

// Appends each cast. False if one has another layout than when it was recorded.
bool append_cached_casts(const Recording& recording, std::vector<Input>& inputs);

}  // namespace respool

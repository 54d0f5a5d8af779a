#pragma once

// Torch's profiler has CUPTI follow every call of CUDA's runtime and driver, and CUPTI goes on doing so after the
// profiler has stopped. Torch makes many such calls for each kernel, so a host-bound model loses a quarter of its
// speed. These functions narrow that tracing, in torch's own copy of CUPTI. They subscribe to nothing, and the
// profiler's next start overrules them. With a CUPTI that has no such control, or with none, they do nothing.
namespace respool::cuda {

// While torch's profiler runs: only the calls that launch kernels, graphs, copies and fills.
void trace_only_launches();

// While torch's profiler runs: no calls, so that it sees kernels and not what launched them.
void trace_no_calls();

}  // namespace respool::cuda

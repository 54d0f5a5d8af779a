#pragma once

#include "report/io/json_stream.h"
#include "report/model/trace.h"

// The profile of a compiled model. Each function takes sections with the JSON that their marks were read from.
namespace respool::report {

// Takes the scope from the events of launches that have no provenance.
void drop_unknown_scopes(Section& section, Json json);

// A CUDA graph of Inductor's runs its kernels in the order of the generated code. So each takes its op and its modules
// from its counterpart in the reference run `ungraphed`, where that code ran launch by launch. A kernel without a
// counterpart stays unattributed.
void attribute_captured_kernels(Section& replay, Json replay_json, const Section& ungraphed, Json ungraphed_json);

}  // namespace respool::report

#pragma once

#include "frontend/region/invocation.h"

// A call may put its results into a dict that it is given, as sentence-transformers' modules do. To plans and scripts
// such stores are part of the result, and are made once the call is done. That covers new keys, and tensors that take
// the place of tensors, in the dicts and UserDicts that are themselves arguments.
namespace respool {

std::vector<py::dict> dict_arguments(const Invocation& call);

// The same call, whose Python takes those stores back and returns them beside its result. `call` must outlive it.
Invocation with_deferred_stores(const Invocation& call);

// Makes the stores that such a call has returned, and returns its result. `dicts` are its dict arguments.
py::object make_deferred_stores(const std::vector<py::dict>& dicts, const py::object& returned);

}  // namespace respool

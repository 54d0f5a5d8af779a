#pragma once

#include <string_view>

#include "report/compile/model.h"

namespace respool::report {

std::string compiles_as_json(const Compiles& compiles);
// A line of JSON for each event.
std::string compiles_as_timeline(const Compiles& compiles);
std::string compiles_as_text(const Compiles& compiles, bool markdown);
// With `links`, the page stands in the folder that `write_compiles` writes.
std::string compiles_as_html(const Compiles& compiles, bool links);

// Writes no file that exists. Returns the paths of those it wrote, one to a line.
std::string write_compiles(const Compiles& compiles, const std::string& folder);

// For a profile: the launches of a generated module as JSON, given the two records of respool's hooks or nothing.
std::string launches_as_json(std::string source, const std::string& nodes, std::string lowering);

// "Block.forward", with what sets a graph apart from others of that function.
std::string title_of(const CompiledFrame& frame, const CompiledGraph* graph = nullptr);
// "model.py:12"
std::string short_place(std::string_view where);
std::string bytes_text(double bytes);

}  // namespace respool::report

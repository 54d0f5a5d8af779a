#pragma once

#include <optional>
#include <string>
#include <string_view>

// The invalid JSON that torch.profiler writes.
namespace respool::report {

// The profiler does not escape a quote in a name. For a `text` that starts with an event, gives the event up to the end
// of its name as valid JSON, and the bytes of `text` that this stands for.
struct MendedStart {
  std::string text;
  size_t replaces;
};
std::optional<MendedStart> with_escaped_name(std::string_view text);

// Makes null of an event's inf, nan and N/A, which come of rates over a time of 0.
std::string without_bare_words(std::string_view event);

}  // namespace respool::report

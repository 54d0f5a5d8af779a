#pragma once

#include <optional>
#include <string>
#include <string_view>

// The invalid JSON that torch.profiler writes.
namespace respool::report {

struct MendedStart {
  std::string text;
  size_t replaces;  // the number of bytes that `text` stands for
};

// The profiler does not escape a quote in a name. For a `text` that starts with an event, gives the event up to the end
// of its name.
std::optional<MendedStart> with_escaped_name(std::string_view text);

// The profiler makes a slash of the backslash before a quote in the user's metadata, and gives each value a line. For a
// `text` that starts with such a value, gives the value, which the caller must check by parsing it.
std::optional<MendedStart> with_escaped_metadata(std::string_view text);

// Makes null of an event's inf, nan and N/A, which come of rates over a time of 0.
std::string without_bare_words(std::string_view event);

}  // namespace respool::report

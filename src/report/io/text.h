#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

// Small operations on text, and making it safe for each format.
namespace respool::report {

std::string_view trimmed(std::string_view text);
std::string lowered(std::string_view text);
bool has_any(std::string_view text, std::initializer_list<std::string_view> parts);

// A path without its folders.
std::string_view file_name(std::string_view path);

// In characters of UTF-8.
size_t width_of(std::string_view text);
std::string shortened(std::string_view text, size_t width);

// "12.3 us", "4.56 ms", "1.20 s".
std::string time_text(double microseconds);
// "12.3%", or nothing if either is 0.
std::string share_text(double part, double whole);

// Without the control characters that a terminal would obey.
std::string for_terminal(std::string_view text);
std::string for_markdown(std::string_view text);
// Quoted, and never a formula to a spreadsheet.
std::string for_csv(std::string_view text);
// Quoted, and safe inside an HTML script element.
std::string for_json(std::string_view text);

}  // namespace respool::report

#include "report/io/text.h"

#include <fmt/format.h>

#include <algorithm>

namespace respool::report {
namespace {

bool starts_character(char byte) { return (byte & 0xc0) != 0x80; }
bool is_control(char byte) { return static_cast<unsigned char>(byte) < 0x20 || byte == 0x7f; }

}  // namespace

std::string_view trimmed(std::string_view text) {
  const size_t first = text.find_first_not_of(" \t");
  return first == std::string_view::npos ? "" : text.substr(first, text.find_last_not_of(" \t") + 1 - first);
}

std::string lowered(std::string_view text) {
  std::string result(text);
  for (char& letter : result) letter = letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  return result;
}

bool has_any(std::string_view text, std::initializer_list<std::string_view> parts) {
  return std::any_of(parts.begin(), parts.end(), [&](auto part) { return text.find(part) != std::string_view::npos; });
}

std::string_view file_name(std::string_view path) { return path.substr(path.rfind('/') + 1); }

size_t width_of(std::string_view text) { return std::count_if(text.begin(), text.end(), starts_character); }

std::string shortened(std::string_view text, size_t width) {
  if (width_of(text) <= width) return std::string(text);
  size_t end = 0;
  for (size_t seen = 0; !starts_character(text[end]) || ++seen + 3 <= width;) ++end;
  return std::string(text.substr(0, end)) + "...";
}

std::string time_text(double microseconds) {
  if (microseconds < 1e3) return fmt::format("{:.1f} us", microseconds);
  if (microseconds < 1e6) return fmt::format("{:.2f} ms", microseconds / 1e3);
  return fmt::format("{:.2f} s", microseconds / 1e6);
}

std::string share_text(double part, double whole) {
  return part > 0 && whole > 0 ? fmt::format("{:.1f}%", 100 * part / whole) : "";
}

std::string for_terminal(std::string_view text) {
  std::string result(text);
  std::replace_if(result.begin(), result.end(), is_control, ' ');
  return result;
}

std::string for_markdown(std::string_view text) {
  std::string result;
  for (const char symbol : for_terminal(text)) {
    if (symbol == '<' || symbol == '>' || symbol == '&') {
      result += symbol == '<' ? "&lt;" : symbol == '>' ? "&gt;" : "&amp;";
      continue;
    }
    if (std::string_view("\\`*_[]|~$#").find(symbol) != std::string_view::npos) result += '\\';
    result += symbol;
  }
  return result;
}

std::string for_csv(std::string_view text) {
  const std::string plain = for_terminal(text);
  if (plain.empty()) return "";
  std::string result = has_any(trimmed(plain).substr(0, 1), {"=", "+", "-", "@"}) ? "\"'" : "\"";
  for (const char symbol : plain) result.append(symbol == '"' ? 2 : 1, symbol);
  return result + '"';
}

std::string for_json(std::string_view text) {
  std::string result = "\"";
  for (const char symbol : text) {
    if (is_control(symbol) || symbol == '<') {
      result += fmt::format("\\u{:04x}", static_cast<int>(symbol));
      continue;
    }
    if (symbol == '"' || symbol == '\\') result += '\\';
    result += symbol;
  }
  return result + '"';
}

}  // namespace respool::report

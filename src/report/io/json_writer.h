#pragma once

#include <string>
#include <string_view>

namespace respool::report {

// Appends JSON to a string, and minds the commas. A key is empty inside a list.
class JsonWriter {
 public:
  void open(std::string_view key, char bracket);
  void close(char bracket);
  void text(std::string_view key, std::string_view value);
  // To six decimals.
  void number(std::string_view key, double value);
  void literal(std::string_view key, std::string_view json);

  // These write nothing for an empty text or for 0.
  void text_if_any(std::string_view key, std::string_view value);
  void number_if_any(std::string_view key, double value);
  // This writes null for 0.
  void number_or_null(std::string_view key, double value);

  std::string take() { return std::move(text_ += '\n'); }

 private:
  void begin(std::string_view key, bool on_new_line = false);

  std::string text_;
  bool is_first_ = true;
};

}  // namespace respool::report

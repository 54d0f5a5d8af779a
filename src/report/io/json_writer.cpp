#include "report/io/json_writer.h"

#include <fmt/format.h>

#include <cmath>

#include "report/io/text.h"

namespace respool::report {

void JsonWriter::begin(std::string_view key, bool on_new_line) {
  if (!is_first_) text_ += ',';
  if (on_new_line && !text_.empty()) text_ += '\n';
  if (!key.empty()) text_ += for_json(key) + ':';
  is_first_ = false;
}

void JsonWriter::open(std::string_view key, char bracket) {
  begin(key, bracket == '{' || !key.empty());
  text_ += bracket;
  is_first_ = true;
}

void JsonWriter::close(char bracket) {
  text_ += bracket;
  is_first_ = false;
}

void JsonWriter::literal(std::string_view key, std::string_view json) {
  begin(key);
  text_ += json;
}

void JsonWriter::text(std::string_view key, std::string_view value) { literal(key, for_json(value)); }

void JsonWriter::number(std::string_view key, double value) {
  if (!std::isfinite(value)) return literal(key, "null");
  literal(key, fmt::format("{}", std::abs(value) < 1e9 ? std::round(value * 1e6) / 1e6 : value));
}

void JsonWriter::text_if_any(std::string_view key, std::string_view value) {
  if (!value.empty()) text(key, value);
}

void JsonWriter::number_if_any(std::string_view key, double value) {
  if (value != 0) number(key, value);
}

void JsonWriter::number_or_null(std::string_view key, double value) {
  value != 0 ? number(key, value) : literal(key, "null");
}

}  // namespace respool::report

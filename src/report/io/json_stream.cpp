#include "report/io/json_stream.h"

#include <fmt/format.h>

#include <cmath>
#include <optional>
#include <utility>

#include "report/io/json_mending.h"

namespace respool::report {
namespace {

constexpr std::string_view kJsonSpace = " \t\r\n";
constexpr std::string_view kAfterString = ",:]} \t\r\n";
constexpr std::string_view kJsonCut = "the file is cut short: it ends inside its JSON";
constexpr size_t kBatchBytes = 128 << 10;

// One past the last "}" that is followed by ", {", or 0.
size_t likely_end_of_element(std::string_view text) {
  for (size_t at = text.rfind('{'); at != std::string_view::npos && at > 0; at = text.rfind('{', at - 1)) {
    const size_t comma = text.find_last_not_of(kJsonSpace, at - 1);
    if (comma == std::string_view::npos || comma == 0 || text[comma] != ',') continue;
    const size_t brace = text.find_last_not_of(kJsonSpace, comma - 1);
    if (brace != std::string_view::npos && text[brace] == '}') return brace + 1;
  }
  return 0;
}

// True if an object of `size` bytes closes inside a name that holds a quote and a brace.
bool runs_on(std::string_view text, size_t size) {
  const size_t next = text.find_first_not_of(" \t", size);
  return text.starts_with('{') && next != std::string_view::npos &&
         std::string_view(",]}\r\n").find(text[next]) == std::string_view::npos &&
         with_escaped_name(text.substr(0, kBatchBytes));
}

std::optional<Json> member_of(Json object, std::string_view key) {
  if (!object.is_object()) throw BadValue{"expected an object"};
  Json value;
  if (object[key].get(value) || value.is_null()) return std::nullopt;
  return value;
}

}  // namespace

JsonStream::JsonStream(InputFile& source) : source_(source) {
  if (parser_.allocate(kBatchBytes, kDeepest + 2)) throw std::bad_alloc();
}

bool JsonStream::skip_space() {
  do {
    source_.skip(std::min(source_.window().find_first_not_of(kJsonSpace), source_.window().size()));
  } while (source_.window().empty() && source_.more());
  return !source_.window().empty();
}

char JsonStream::peek() {
  if (!skip_space()) source_.fail(kJsonCut);
  return source_.window()[0];
}

bool JsonStream::accept(char symbol) {
  if (peek() != symbol) return false;
  source_.skip(1);
  return true;
}

void JsonStream::expect(char symbol) {
  if (!accept(symbol)) source_.fail(fmt::format("expected '{}' in the JSON", symbol));
}

void JsonStream::expect_end() {
  if (skip_space()) source_.fail("there is more text after the end of the JSON");
}

// Stops early where a string cannot be valid, so that a stray quote does not swallow the file.
size_t JsonStream::end_of_value(size_t start, size_t depth) {
  bool quoted = false;
  bool follows_string = false;
  for (size_t at = start;; ++at) {
    while (at >= source_.window().size()) {
      if (!source_.more()) source_.fail(kJsonCut, at);
    }
    const char symbol = source_.window()[at];
    if (std::exchange(follows_string, false) && kAfterString.find(symbol) == std::string_view::npos) return at + 1;
    if (quoted) {
      if (symbol == '\n') return at;
      at += symbol == '\\';
      follows_string = symbol == '"';
      quoted = !follows_string;
    } else if (symbol == '"') {
      quoted = true;
    } else if (symbol == '{' || symbol == '[') {
      if (++depth > kDeepest) source_.fail("the JSON is nested deeper than the limit of 64 levels", at);
    } else if (depth == 0 && (symbol == ',' || symbol == ':' || symbol == '}' || symbol == ']')) {
      return at;
    } else if ((symbol == '}' || symbol == ']') && --depth == 0) {
      return at + 1;
    }
  }
}

// `size` is that of the value which did not parse. Returns its true size, or 0 if it cannot be mended.
size_t JsonStream::parse_mended_event(size_t size, Json& parsed) {
  const auto parses = [&](std::string_view event) {
    return event.starts_with('{') && event.find("\"ph\"") != std::string_view::npos &&
           !parser_.parse(without_bare_words(event)).get(parsed);
  };
  if (!runs_on(source_.window(), size) && parses(source_.window().substr(0, size))) return size;
  if (source_.window().size() < kBatchBytes) source_.more();
  const auto start = with_escaped_name(source_.window().substr(0, kBatchBytes));
  if (!start) return 0;
  const size_t end = end_of_value(start->replaces, 1);
  return parses(start->text + std::string(source_.window().substr(start->replaces, end - start->replaces))) ? end : 0;
}

void JsonStream::value(const std::function<void(Json)>& visit) {
  peek();
  size_t size = end_of_value(0);
  if (size == 0) source_.fail("this is not valid JSON: a value is missing, as after a last comma");
  Json parsed;
  const auto error =
      runs_on(source_.window(), size) ? simdjson::TAPE_ERROR : parser_.parse(source_.window().data(), size).get(parsed);
  if (error) {
    size = parse_mended_event(size, parsed);
    if (size == 0) source_.fail(fmt::format("this is not valid JSON: {}", simdjson::error_message(error)));
  }
  try {
    visit(parsed);
  } catch (const BadValue& bad) {
    source_.fail(bad.problem);
  }
  source_.skip(size);
}

void JsonStream::skip() {
  peek();
  const auto metadata = with_escaped_metadata(source_.window().substr(0, kBatchBytes));
  if (metadata && !parser_.parse(metadata->text).error()) return source_.skip(metadata->replaces);
  peek() == '[' ? elements([](Json) {}) : value([](Json) {});
}

void JsonStream::members(const std::function<void(const std::string&)>& visit) {
  expect('{');
  if (accept('}')) return;
  do {
    std::string key;
    value([&](Json text) { key = text_of(text, "a key"); });
    expect(':');
    visit(key);
  } while (accept(','));
  expect('}');
}

// Guesses where an element ends, and parses all before that at once: they parse only if the guess is right. Returns
// the number of elements that the caller should take one by one before it tries again.
size_t JsonStream::visit_many(const std::function<void(Json)>& visit) {
  constexpr size_t kAfterWrongGuess = 256;
  if (source_.window().size() < kBatchBytes) source_.more();
  const size_t size = likely_end_of_element(source_.window().substr(0, kBatchBytes));
  batch_.assign("[").append(source_.window().substr(0, size)).append("]").append(simdjson::SIMDJSON_PADDING, ' ');
  simdjson::dom::array many;
  if (size == 0 || parser_.parse(batch_.data(), size + 2, false).get(many)) return kAfterWrongGuess;
  size_t done = 0;
  try {
    for (const Json element : many) {
      visit(element);
      ++done;
    }
  } catch (const BadValue& bad) {
    size_t at = 0;
    for (; done > 0; --done) at = source_.window().find(',', end_of_value(at)) + 1;
    source_.fail(bad.problem, source_.window().find_first_not_of(kJsonSpace, at));
  }
  source_.skip(size);
  expect(',');
  return 0;
}

void JsonStream::elements(const std::function<void(Json)>& visit) {
  expect('[');
  if (accept(']')) return;
  size_t singly = 0;
  do {
    while (singly == 0) singly = visit_many(visit);
    --singly;
    value(visit);
  } while (accept(','));
  expect(']');
}

double number_of(Json value, std::string_view what) {
  constexpr double kLargest = 1e30;  // so that sums stay finite
  double number = 0;
  if (value.get(number)) throw BadValue{fmt::format("{} must be a number", what)};
  if (std::abs(number) > kLargest) throw BadValue{fmt::format("{} is out of range: {}", what, number)};
  return number;
}

std::string_view text_of(Json value, std::string_view what) {
  std::string_view text;
  if (value.get(text)) throw BadValue{fmt::format("{} must be a string", what)};
  return text;
}

simdjson::dom::array list_of(Json value, std::string_view what) {
  simdjson::dom::array list;
  if (value.get(list)) throw BadValue{fmt::format("{} must be a list", what)};
  return list;
}

double number_at(Json object, std::string_view key, double otherwise) {
  const auto value = member_of(object, key);
  return value ? number_of(*value, key) : otherwise;
}

std::string_view text_at(Json object, std::string_view key) {
  const auto value = member_of(object, key);
  return value ? text_of(*value, key) : "";
}

int32_t whole_number_of(double number, std::string_view what, int32_t least, int32_t most) {
  if (number >= least && number <= most && number == std::floor(number)) return static_cast<int32_t>(number);
  throw BadValue{fmt::format("{} must be a whole number from {} to {}, not {}", what, least, most, number)};
}

void for_each_at(Json object, std::string_view key, const std::function<void(Json)>& visit) {
  if (const auto value = member_of(object, key)) {
    for (const Json element : list_of(*value, key)) visit(element);
  }
}

}  // namespace respool::report

#pragma once

#include <simdjson.h>

#include <functional>

#include "report/io/input_file.h"

namespace respool::report {

using Json = simdjson::dom::element;

// Thrown by whoever is handed a value. The stream adds the file and the line.
struct BadValue {
  std::string problem;
};

// Walks through JSON of any size. Each of its functions consumes the next value. It mends the events of a trace.
class JsonStream {
 public:
  static constexpr size_t kDeepest = 64;

  explicit JsonStream(InputFile& source);

  // `visit` must consume each member's value.
  void members(const std::function<void(const std::string& key)>& visit);
  void elements(const std::function<void(Json)>& visit);
  void value(const std::function<void(Json)>& visit);
  void skip();

  char peek();
  void expect_end();

 private:
  bool skip_space();
  bool accept(char symbol);
  void expect(char symbol);
  size_t end_of_value(size_t start, size_t depth = 0);
  size_t parse_mended_event(size_t size, Json& parsed);
  size_t visit_many(const std::function<void(Json)>& visit);

  InputFile& source_;
  simdjson::dom::parser parser_;
  std::string batch_;
};

// These throw BadValue. A member that is absent or null gives the default.
double number_of(Json value, std::string_view what);
std::string_view text_of(Json value, std::string_view what);
simdjson::dom::array list_of(Json value, std::string_view what);
double number_at(Json object, std::string_view key, double otherwise = 0);
std::string_view text_at(Json object, std::string_view key);
int32_t whole_number_of(double number, std::string_view what, int32_t least = 0, int32_t most = INT32_MAX);
void for_each_at(Json object, std::string_view key, const std::function<void(Json)>& visit);

}  // namespace respool::report

// TorchTrace: reading the events.

#include <fmt/format.h>

#include <charconv>
#include <cmath>
#include <optional>

#include "report/aten_cost.h"
#include "report/torch_trace.h"
#include "report/words.h"

namespace respool::report {
namespace {

// A tool that wrote the trace again may have made 7.0 of 7.
std::optional<int64_t> integer_of(Json value) {
  if (int64_t whole = 0; !value.get(whole)) return whole;
  if (double real = 0; !value.get(real) && std::abs(real) < 1e18) return static_cast<int64_t>(real);
  return std::nullopt;
}

int64_t integer_at(const std::optional<Json>& object, std::string_view key, int64_t otherwise) {
  Json value;
  return object && !(*object)[key].get(value) ? integer_of(value).value_or(otherwise) : otherwise;
}

// Older versions write some ids as strings.
int64_t id_of(Json value) {
  std::string_view text;
  return value.get(text) ? integer_of(value).value_or(0) : static_cast<int64_t>(TextHash()(text));
}

void append_bytes(std::string& key, Json value) {
  simdjson::dom::array list;
  std::string_view text;
  if (!value.get(list)) {
    for (const Json item : list) append_bytes(key, item);
  } else if (!value.get(text)) {
    key += text;
  } else {
    const int64_t number = id_of(value);
    key.append(reinterpret_cast<const char*>(&number), sizeof number);
  }
  key += ';';
}

uint32_t launch_hash(const std::optional<Json>& args) {
  std::string key;
  for (const std::string_view name : {"block", "registers per thread"}) {
    if (Json value; args && !(*args)[name].get(value)) append_bytes(key, value);
  }
  return static_cast<uint32_t>(TextHash()(key));
}

std::vector<double> sizes_in(Json value) {
  std::vector<double> sizes;
  simdjson::dom::array list;
  if (value.get(list)) return sizes;
  for (const Json item : list) {
    if (const auto size = integer_of(item)) sizes.push_back(static_cast<double>(*size));
  }
  return sizes;
}

std::vector<Operand> operands_in(simdjson::dom::array dims, simdjson::dom::array types) {
  std::vector<Operand> operands;
  auto type = types.begin();
  for (auto sizes = dims.begin(); sizes != dims.end() && type != types.end(); ++sizes, ++type) {
    std::string_view name;
    if ((*type).get(name) || name.empty() || has_any(name, {"Scalar", "List"})) continue;
    operands.push_back({std::string(name), sizes_in(*sizes)});
  }
  return operands;
}

}  // namespace

struct TorchTrace::Fields {
  std::string_view category;
  std::string_view name;
  std::optional<Json> start;
  std::optional<Json> duration;
  std::optional<Json> args;
  std::pair<int64_t, int64_t> thread;

  double time(const std::optional<Json>& value, std::string_view what) const {
    if (!value) throw BadValue{fmt::format("the event {} has no {}", shortened(name, 40), what)};
    return number_of(*value, what);
  }
};

void TorchTrace::add(Json event) {
  using Role = Note::Role;
  simdjson::dom::object object;
  if (event.get(object)) throw BadValue{"an event of a trace must be an object"};
  Fields fields;
  bool is_span = false;
  for (const auto member : object) {
    const std::string_view key = member.key;
    if (key == "ph") {
      is_span = text_of(member.value, key) == "X";
      if (!is_span) return;
    } else if (key == "cat") {
      fields.category = text_of(member.value, key);
    } else if (key == "name") {
      fields.name = text_of(member.value, key);
    } else if (key == "pid" || key == "tid") {
      (key == "pid" ? fields.thread.first : fields.thread.second) = id_of(member.value);
    } else if (key == "ts" || key == "dur" || key == "args") {
      (key == "ts" ? fields.start : key == "dur" ? fields.duration : fields.args) = member.value;
    }
  }
  if (!is_span) return;

  const std::string_view category = fields.category;
  const std::string_view name = fields.name;
  if (category == "kernel" || category == "gpu_memcpy" || category == "gpu_memset") {
    add_kernel(fields);
  } else if (category == "cuda_runtime" || category == "cuda_driver") {
    const Role role = has_any(name, {"GraphLaunch"})    ? Role::GraphLaunch
                      : has_any(name, {"LaunchKernel"}) ? Role::Launch
                                                        : Role::OtherCall;
    add_span(fields, plain_note(role, ""), integer_at(fields.args, "correlation", -1));
  } else if (!marks_.empty()) {
    constexpr std::string_view kMark = "respool#";
    size_t index = marks_.size();
    if (name.starts_with(kMark)) std::from_chars(name.data() + kMark.size(), name.data() + name.size(), index);
    if (index >= marks_.size() || category.starts_with("gpu_")) return;
    ++marks_seen_;
    add_span(fields, &marks_[index], integer_at(fields.args, "External id", -1));
  } else if (category == "cpu_op") {
    add_span(fields, op_note(fields), integer_at(fields.args, "External id", -1));
  } else if (category == "user_annotation") {
    add_span(fields, plain_note(Role::Annotation, name), -1);
  } else if (category == "python_function") {
    constexpr std::string_view kModule = "nn.Module: ";
    if (name.starts_with(kModule)) {
      add_span(fields, plain_note(Role::Module, name.substr(kModule.size())), -1);
    } else if (!name.starts_with('<') && !name.starts_with("torch/") && !has_any(name, {"/torch/"})) {
      add_span(fields, plain_note(Role::Function, name), -1);
    }
  }
}

void TorchTrace::add_kernel(const Fields& fields) {
  double duration = fields.time(fields.duration, "dur");
  if (duration < 0 || duration > kLongestTime) {
    ++impossible_;
    duration = 0;
  }
  Name grid;
  if (Json sizes; fields.args && !(*fields.args)["grid"].get(sizes)) {
    key_.assign("grid");
    append_bytes(key_, sizes);
    const auto [place, is_new] = notes_.try_emplace(key_);
    if (is_new) place->second.event.grid = report_.names(fmt::format("{}", fmt::join(sizes_in(sizes), ",")));
    grid = place->second.event.grid;
  }
  const auto small = [&](std::string_view key) {
    return static_cast<int32_t>(integer_at(fields.args, key, 0) & INT32_MAX);
  };
  const bool is_copy = fields.category != "kernel";
  const int64_t bytes = is_copy ? std::max<int64_t>(integer_at(fields.args, "bytes", 0), 0) : 0;
  kernels_.push_back({fields.time(fields.start, "ts"), duration, integer_at(fields.args, "External id", -1),
                      integer_at(fields.args, "correlation", -1), static_cast<double>(bytes),
                      report_.names(fields.name), grid, small("device"), small("stream"),
                      marks_.empty() ? 0 : launch_hash(fields.args), is_copy});
}

void TorchTrace::add_span(const Fields& fields, const Note* note, int64_t id) {
  const double start = fields.time(fields.start, "ts");
  double duration = fields.time(fields.duration, "dur");
  if (duration < 0 || (duration > kLongestTime && note->role == Note::Role::Op)) {
    ++impossible_;
    duration = 0;
  }
  const int32_t thread = threads_.try_emplace(fields.thread, threads_.size()).first->second;
  spans_.push_back({start, start + duration, note, id, thread});
}

const TorchTrace::Note* TorchTrace::plain_note(Note::Role role, std::string_view name) {
  key_.assign(1, static_cast<char>(role)).append(name);
  const auto [place, is_new] = notes_.try_emplace(key_);
  if (is_new) place->second = {role, {.name = report_.names(name)}};
  return &place->second;
}

const TorchTrace::Note* TorchTrace::op_note(const Fields& fields) {
  Json dims;
  Json types;
  if (!fields.args || (*fields.args)["Input Dims"].get(dims) || (*fields.args)["Input type"].get(types)) {
    return plain_note(Note::Role::Op, fields.name);
  }
  key_.assign("op").append(fields.name);
  append_bytes(key_, dims);
  append_bytes(key_, types);
  const auto [place, is_new] = notes_.try_emplace(key_);
  if (is_new) {
    const std::vector<Operand> operands = operands_in(list_of(dims, "Input Dims"), list_of(types, "Input type"));
    place->second.event = {.name = report_.names(fields.name),
                           .shapes = report_.names(shapes_text(operands)),
                           .flops = aten_flops(fields.name, operands, {})};
  }
  return &place->second;
}

}  // namespace respool::report

// TorchTrace: reading the events.

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>

#include "base/names.h"
#include "report/analysis/aten_cost.h"
#include "report/io/text.h"
#include "report/readers/torch_trace.h"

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

// The first versions wrote no types. There, what has sizes is a tensor.
std::vector<Operand> operands_in(simdjson::dom::array dims, const std::vector<std::string_view>& types) {
  std::vector<Operand> operands;
  size_t index = 0;
  for (const Json list : dims) {
    const std::string_view type = index < types.size() ? types[index] : "";
    ++index;
    std::vector<double> sizes = sizes_in(list);
    if (types.empty() ? sizes.empty() : type.empty() || has_any(type, {"Scalar", "List"})) continue;
    operands.push_back({std::string(type), std::move(sizes)});
  }
  return operands;
}

std::string_view string_or_nothing(simdjson::simdjson_result<Json> value) {
  std::string_view text;
  return value.get(text) ? "" : text;
}

std::vector<std::string_view> strings_in(simdjson::simdjson_result<Json> value) {
  std::vector<std::string_view> texts;
  if (simdjson::dom::array list; !value.get(list)) {
    for (Json item : list) texts.push_back(item.is_string() ? item.get_string().value_unsafe() : "");
  }
  return texts;
}

// With profile_memory, even a trace of the CPU's activity alone has these.
bool is_device_allocation(Json event) {
  constexpr int64_t kCpu = 0, kMeta = 14;  // of c10::DeviceType
  int64_t type = kCpu;
  return string_or_nothing(event["name"]) == "[memory]" && !event["args"]["Device Type"].get(type) && type != kCpu &&
         type != kMeta;
}

// Before torch had a category for ranges, its own were ops.
bool is_range_of_torch(std::string_view op) {
  return op.starts_with("ProfilerStep#") || op.starts_with("Optimizer.") || op.starts_with("enumerate(DataLoader)#");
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
      if (!is_span && accelerator_.empty() && is_device_allocation(event)) accelerator_ = "accelerator";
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

  using Kind = Category::Kind;
  const Category category = category_named(fields.category);
  const std::string_view name = fields.name;
  // Gaudi's runtime also goes by the category of any other back end.
  if (!category.device.empty() && (accelerator_.empty() || accelerator_ == "accelerator"))
    accelerator_ = category.device;
  if (category.kind == Kind::Kernel || category.kind == Kind::Copy || category.kind == Kind::Command) {
    add_kernel(fields, category.kind);
  } else if (category.kind == Kind::Call) {
    add_call(fields);
  } else if (!marks_.empty()) {
    constexpr std::string_view kMark = "respool#";
    size_t index = marks_.size();
    if (name.starts_with(kMark)) std::from_chars(name.data() + kMark.size(), name.data() + name.size(), index);
    if (index >= marks_.size() || fields.category.starts_with("gpu_")) return;
    ++marks_seen_;
    add_span(fields, &marks_[index], integer_at(fields.args, "External id", -1));
  } else if (category.kind == Kind::Annotation || (category.kind == Kind::Op && is_range_of_torch(name))) {
    add_span(fields, plain_note(Role::Annotation, name), -1);
  } else if (category.kind == Kind::Op) {
    add_span(fields, op_note(fields), integer_at(fields.args, "External id", -1));
  } else if (category.kind == Kind::Python) {
    add_python(fields);
  } else if (category.kind == Kind::Counters) {
    ++counters_;
  } else if (category.kind == Kind::Unread) {
    Amount& amount = unread_[std::string(fields.category)];
    ++amount.count;
    if (double time = 0; fields.duration && !fields.duration->get(time))
      amount.time += std::clamp(time, 0.0, kLongestTime);
  }
}

void TorchTrace::add_call(const Fields& fields) {
  using Role = Note::Role;
  const bool launches =
      has_any(fields.name, {"LaunchKernel", "KernelLaunch", "LaunchCooperativeKernel", "runFunction"});
  const Role role = has_any(fields.name, {"GraphLaunch"}) ? Role::GraphLaunch
                    : launches                            ? Role::Launch
                                                          : Role::OtherCall;
  launches_ += role != Role::OtherCall;
  add_span(fields, plain_note(role, ""), integer_at(fields.args, "correlation", -1));
}

void TorchTrace::add_python(const Fields& fields) {
  constexpr std::string_view kModule = "nn.Module: ";
  const std::string_view name = fields.name;
  if (name.starts_with(kModule)) {
    add_span(fields, plain_note(Note::Role::Module, name.substr(kModule.size())), -1);
  } else if (!name.starts_with('<') && !name.starts_with("torch/") && !has_any(name, {"/torch/"})) {
    add_span(fields, plain_note(Note::Role::Function, name), -1);
  }
}

void TorchTrace::add_kernel(const Fields& fields, Category::Kind kind) {
  const bool is_command = kind == Category::Kind::Command;
  if (is_command && is_one_of(fields.name, {"event_wait", "event_record"})) return;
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
  // Other back ends name the device and the stream only as the event's process and thread.
  const auto small = [&](std::string_view key, int64_t otherwise) {
    return static_cast<int32_t>(integer_at(fields.args, key, otherwise) & INT32_MAX);
  };
  const std::string_view direction = is_command && fields.args ? string_or_nothing((*fields.args)["direction"]) : "";
  const bool is_copy = kind == Category::Kind::Copy || !direction.empty();
  const bool is_inbound =
      is_copy && (direction == "HOST_TO_DEVICE" ||
                  has_any(fields.name, {"Memcpy HtoD", "Memcpy H2D", "Memcpy M2D", "CopyHostToDevice"}));
  const int64_t bytes = is_copy ? std::max<int64_t>(integer_at(fields.args, is_command ? "size" : "bytes", 0), 0) : 0;
  const int64_t correlation = integer_at(fields.args, "correlation", -1);
  int64_t external = integer_at(fields.args, "External id", -1);
  // Around torch 2.0 this key repeats the correlation, which may be the id of any op. Earlier, another key had the
  // op's.
  if (marks_.empty() && (external < 0 || external == correlation))
    external = integer_at(fields.args, "external id", -1);
  kernels_.push_back({fields.time(fields.start, "ts"), duration, external, correlation, static_cast<double>(bytes),
                      report_.names(fields.name), grid, small("device", fields.thread.first),
                      small("stream", fields.thread.second), marks_.empty() ? 0 : launch_hash(fields.args), is_copy,
                      is_inbound});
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
  const bool has_dims =
      fields.args && (!(*fields.args)["Input Dims"].get(dims) || !(*fields.args)["Input dims"].get(dims));
  const bool has_values = has_dims && is_convolution(fields.name);
  key_.assign("op").append(fields.name);
  if (has_dims) append_bytes(key_, dims);
  if (Json types; has_dims && !(*fields.args)["Input type"].get(types)) append_bytes(key_, types);
  if (Json values; has_values && !(*fields.args)["Concrete Inputs"].get(values)) append_bytes(key_, values);
  const auto [place, is_new] = notes_.try_emplace(key_);
  if (is_new) {
    std::vector<Operand> tensors;
    std::vector<std::string_view> values;
    if (has_dims) {
      tensors = operands_in(list_of(dims, "Input Dims"), strings_in((*fields.args)["Input type"]));
      values = strings_in((*fields.args)["Concrete Inputs"]);
    }
    const Flops flops = traced_flops(fields.name, tensors, values);
    place->second.event = {.unknown_flops = flops.unknown,
                           .name = report_.names(fields.name),
                           .shapes = report_.names(shapes_text(tensors)),
                           .flops = flops.count};
  }
  return &place->second;
}

}  // namespace respool::report

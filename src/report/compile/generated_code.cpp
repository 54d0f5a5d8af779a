#include "report/compile/generated_code.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <utility>

#include "report/io/text.h"

namespace respool::report {
namespace {

constexpr size_t kNowhere = std::string_view::npos;

double element_bytes(std::string_view dtype) {
  const size_t digit = dtype.find_first_of("123456789");
  int bits = 8;
  if (digit != kNowhere) std::from_chars(dtype.data() + digit, dtype.data() + dtype.size(), bits);
  return std::max(bits / 8, 1);
}

// buf0 = empty_strided_cpu((4, s0), (s0, 1), torch.float32)
GraphBuffer allocation(std::string_view name, std::string_view call) {
  return temporary_buffer(name, text_between(call, "), torch.", ")"), comma_list(text_between(call, "((", "), (")));
}

class CodeReader {
 public:
  GeneratedCode run(std::string_view source) {
    for (const std::string_view line : lines_of(source)) {
      ++line_;
      const bool was_quoted = !quote_.empty();
      follow_quotes(line);
      if (!was_quoted) read_statement(trimmed(line));
      if (defined_) defined_->last_line = line_;
      if (quote_.empty()) defined_ = nullptr;
    }
    return std::move(code_);
  }

 private:
  // Kernels are defined in strings of many lines.
  void follow_quotes(std::string_view line) {
    if (quote_.empty() && trimmed(line).starts_with('#')) return;
    for (size_t at = 0; at + 3 <= line.size(); ++at) {
      const std::string_view three = line.substr(at, 3);
      if (line[at] == '\\') {
        ++at;
      } else if (quote_.empty() ? three == "'''" || three == R"(""")" : three == quote_) {
        quote_ = quote_.empty() ? three : "";
        at += 2;
      }
    }
  }

  void read_comment(std::string_view text) {
    if (text.starts_with("# AOT ID:")) {
      code_.kind = has_any(text, {"_backward'"}) ? "backward" : has_any(text, {"_forward'"}) ? "forward" : "inference";
    } else {
      read_launch_comment(text, next_);
    }
  }

  void read_statement(std::string_view text) {
    if (text.starts_with('#')) return read_comment(text);
    if (text.starts_with("def ")) {
      function_ = leading_name(text.substr(4));
      code_.has_entry = code_.has_entry || function_ == "call" || function_.starts_with("partition_");
      next_ = {};
      return;
    }
    std::string_view result = leading_name(text);
    if (text.substr(result.size()).starts_with(" = ")) {
      text.remove_prefix(result.size() + 3);
    } else {
      result = {};
    }
    std::string_view callee = leading_name(text);
    if (!text.substr(callee.size()).starts_with('(')) return;
    if (callee.starts_with("async_compile.") && !result.empty()) {
      const std::string_view back_end = callee.substr(callee.find('.') + 1);
      defined_ = &(definitions_[result] = {.kind = std::string(back_end.starts_with("cpp") ? "cpp" : back_end),
                                           .first_line = line_});
    } else if (callee.starts_with("empty_strided") && !result.empty()) {
      code_.buffers.push_back(allocation(result, text));
    } else if (!function_.empty()) {
      if (callee.ends_with(".run")) callee.remove_suffix(4);
      add_launch(callee.ends_with(".copy_") ? "aten.copy_" : callee);
    }
  }

  void add_launch(std::string_view name) {
    if (const auto found = definitions_.find(name); found != definitions_.end()) {
      next_.kind = found->second.kind;
      next_.first_line = found->second.first_line;
      next_.last_line = found->second.last_line;
    } else if (name.starts_with("extern_kernels.") || name.starts_with("torch.ops.") || name.starts_with("aten.")) {
      next_.kind = "extern";
    } else {
      return;
    }
    next_.name = name;
    next_.function = function_;
    next_.line = line_;
    code_.launches.push_back(std::exchange(next_, {}));
  }

  GeneratedCode code_{"inference"};
  std::map<std::string_view, KernelLaunch> definitions_;
  KernelLaunch* defined_ = nullptr;
  KernelLaunch next_;
  std::string_view function_;
  std::string_view quote_;
  int line_ = 0;
};

}  // namespace

std::vector<std::string_view> lines_of(std::string_view text) {
  std::vector<std::string_view> lines;
  for (size_t at = 0; at < text.size();) {
    const size_t end = std::min(text.find('\n', at), text.size());
    lines.push_back(text.substr(at, end - at));
    at = end + 1;
  }
  return lines;
}

std::string_view text_between(std::string_view text, std::string_view opening, std::string_view closing) {
  const size_t at = text.find(opening);
  if (at == kNowhere) return {};
  text.remove_prefix(at + opening.size());
  return trimmed(text.substr(0, text.find(closing)));
}

std::vector<std::string> comma_list(std::string_view text) {
  std::vector<std::string> items;
  for (size_t at = 0; at < text.size();) {
    const size_t end = std::min(text.find(',', at), text.size());
    if (const std::string_view item = trimmed(text.substr(at, end - at)); !item.empty()) items.emplace_back(item);
    at = end + 1;
  }
  return items;
}

std::string_view leading_name(std::string_view text) {
  const auto is_part = [](unsigned char symbol) { return std::isalnum(symbol) || symbol == '_' || symbol == '.'; };
  return text.substr(0, std::find_if_not(text.begin(), text.end(), is_part) - text.begin());
}

GraphBuffer temporary_buffer(std::string_view name, std::string_view dtype, std::vector<std::string> shape) {
  GraphBuffer buffer{std::string(name), "temporary", std::string(dtype), std::move(shape), element_bytes(dtype)};
  for (const std::string& size : buffer.shape) {
    int64_t count = 0;
    const bool is_number =
        std::from_chars(size.data(), size.data() + size.size(), count).ptr == size.data() + size.size();
    buffer.bytes *= is_number ? static_cast<double>(count) : 0;
  }
  return buffer;
}

void read_launch_comment(std::string_view text, KernelLaunch& launch) {
  if (has_any(text, {"Source Nodes: ["})) {
    launch.source_nodes = comma_list(text_between(text, "Source Nodes: [", "]"));
    launch.aten_ops = comma_list(text_between(text, "Original ATen: [", "]"));
  } else if (const std::string_view handle = text_between(text, "[Provenance debug handles] ", " "); !handle.empty()) {
    launch.debug_handle = handle;
  }
}

GeneratedCode read_generated_code(std::string_view source) { return CodeReader().run(source); }

std::vector<GraphNode> read_printed_graph(std::string_view text) {
  std::vector<GraphNode> nodes;
  std::string_view where;
  for (std::string_view line : lines_of(text)) {
    line = trimmed(line);
    if (line.starts_with('#') || line.starts_with("def ")) {
      const std::string_view place = text_between(line, "File: ", ", code: ");
      where = place.substr(0, place.rfind(" in "));
      continue;
    }
    const std::string_view name = leading_name(line);
    const std::string_view value = text_between(line, " = ", ";  ");
    std::string_view target = leading_name(value);
    if (name.empty() || target == value) continue;
    if (!value.substr(target.size()).starts_with('(')) target = value;  // an operator
    if (target.starts_with("torch.ops.")) target.remove_prefix(10);
    nodes.push_back({.name = std::string(name), .target = shortened(target, 80), .where = std::string(where)});
  }
  return nodes;
}

std::vector<std::string> read_guards(std::string_view tree) {
  std::vector<std::string> guards;
  for (const std::string_view line : lines_of(tree)) {
    const std::string_view guard = text_between(line, "+- ", "  # ");
    if (!guard.empty() && !has_any(leading_name(guard), {"Manager"})) guards.emplace_back(guard);
  }
  return guards;
}

GraphBreak read_graph_break(std::string_view text) {
  // The cause is the line above the explanation. Some breaks have only a reason.
  const size_t explanation = text.find("\n  Explanation:");
  std::string_view reason = text_between(text, "Reason: ", "\n");
  if (explanation != kNowhere) {
    reason = text.substr(0, explanation);
    reason.remove_prefix(reason.rfind('\n') + 1);
    if (has_any(reason, {"Reason: "})) reason = text_between(reason, "Reason: ", "\n");
  }
  GraphBreak found{std::string(reason.empty() ? text.substr(0, text.find('\n')) : reason),
                   std::string(text_between(text, "in user code at ", "\n")),
                   std::string(trimmed(text.substr(0, text.find("\nTraceback (most recent call last)"))))};
  if (explanation != kNowhere) found.reason.append(": ").append(text_between(text, "\n  Explanation: ", "\n"));
  return found;
}

}  // namespace respool::report

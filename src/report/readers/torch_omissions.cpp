// TorchTrace: what an imported trace ran on, and what its report leaves out.

#include <fmt/format.h>

#include <algorithm>

#include "base/add_once.h"
#include "report/io/text.h"
#include "report/readers/torch_trace.h"

namespace respool::report {

// A trace of the CPU's activity alone still names the ops that only a GPU has.
bool TorchTrace::used_accelerator() const {
  return has_kernels() || launches_ > 0 || !accelerator_.empty() || std::ranges::any_of(notes_, [](const auto& entry) {
           const std::string_view name = *entry.second.event.name;
           return name.starts_with("nccl:") ||
                  has_any(name, {"aten::cudnn_convolution", "aten::cudnn_batch_norm", "aten::miopen_", "aten::_mps_",
                                 "aten::mps_", "aten::_flash_attention_forward", "aten::_efficient_attention_forward"});
         });
}

std::string TorchTrace::device(const std::map<int32_t, std::string>& names) const {
  if (!used_accelerator()) return unread_.empty() ? "CPU" : "host";
  std::vector<std::string> used;
  for (const auto& [id, name] : names) {
    if (std::ranges::find(kernels_, id, &Kernel::device) != kernels_.end()) add_once(used, name);
  }
  if (used.empty() && !names.empty()) used.push_back(names.begin()->second);
  std::string text = fmt::format("{}", fmt::join(used, ", "));
  if (text.empty()) {
    text = accelerator_.empty() ? "GPU" : accelerator_;
  } else if (accelerator_ == "MTIA") {
    text.insert(0, "MTIA ");  // its devices go by bare code names
  }
  return has_kernels() ? text : "host of " + text;
}

std::string TorchTrace::unread_text() const {
  constexpr size_t kMaxListed = 8;
  std::vector<std::string> parts;
  for (const auto& [category, amount] : unread_) {
    if (parts.size() == kMaxListed) {
      parts.emplace_back("more");
      break;
    }
    parts.push_back(fmt::format("{} {} ({})", amount.count,
                                category.empty() ? "without a category" : "of \"" + shortened(category, 40) + '"',
                                time_text(amount.time)));
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::string TorchTrace::why_no_kernels() const {
  if (counters_ > 0) {
    return fmt::format("CUPTI's range profiler took counters of {} kernels, and does not time them", counters_);
  }
  if (launches_ > 0) {
    return fmt::format(
        "the trace has {} launches and none of their kernels, as when another tool holds the device's "
        "profiler",
        launches_);
  }
  return "the trace has no kernels, as when the profiler's activities leave out the device";
}

std::string TorchTrace::why_empty() const {
  if (used_accelerator() && unread_.empty()) return "this trace has no ops, and no device times: " + why_no_kernels();
  if (unread_.empty()) return "this trace has no ops and no kernels: none ran while the profiler was recording";
  return "this trace has no ops and no kernels in the categories of torch.profiler. Its other events are " +
         unread_text();
}

std::vector<std::string> TorchTrace::omissions() const {
  constexpr double kWorthSaying = 0.1;  // of the ops' time
  std::vector<std::string> lines;
  if (used_accelerator() && !has_kernels()) {
    lines.push_back(fmt::format("The times are the host's, not the device's: {}.", why_no_kernels()));
  }
  if (!unread_.empty()) {
    lines.push_back(fmt::format("Events that respool cannot interpret are left out: {}.", unread_text()));
  }
  if (unlaunched_.count > 0) {
    lines.push_back(fmt::format(
        "{} device events ({}) have no launch in the trace, as when they were issued before it began. They count in "
        "the times, but have no op, no module and no FLOPs.",
        unlaunched_.count, time_text(unlaunched_.time)));
  }
  if (only_views_) lines.emplace_back("The ops of this trace only allocate or make views.");
  if (outer_time_ - op_time_ > kWorthSaying * outer_time_) {
    lines.push_back(fmt::format("Ops that call other ops, such as {}, spend {} outside of those, which is not counted.",
                                shortened(*longest_caller_, 60), time_text(outer_time_ - op_time_)));
  }
  return lines;
}

}  // namespace respool::report

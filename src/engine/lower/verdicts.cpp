#include "engine/lower/verdicts.h"

#include <ATen/Context.h>
#include <ATen/Version.h>
#include <dlfcn.h>

#include <charconv>
#include <mutex>
#include <sstream>

#include "base/disk_cache.h"
#include "base/effort.h"
#include "base/forks.h"
#include "base/lru_cache.h"
#include "engine/aten/aten_call.h"
#include "engine/aten/tensors.h"

namespace respool {
namespace {

constexpr size_t kMaxRemembered = 8192;
constexpr uintmax_t kVerdictBytesOnDisk = 64 << 20;

struct Verdicts {
  ForkSafeMutex mutex;
  LruCache<std::string, std::optional<int>> remembered{kMaxRemembered};  // also that the disk has none
  const DiskCache stored{cache_folder("verdicts"), kVerdictBytesOnDisk};
};

Verdicts& verdicts() {
  static auto* const shared = new Verdicts;  // the background thread may outlive the statics
  return *shared;
}

// Tells builds apart, by the file that holds a function.
std::string build_of(const void* function) {
  Dl_info info{};
  if (dladdr(function, &info) == 0) return "";
  std::error_code error;
  return c10::str(info.dli_fname, ' ', std::filesystem::file_size(info.dli_fname, error), ' ',
                  std::filesystem::last_write_time(info.dli_fname, error).time_since_epoch().count(), '\n');
}

std::string key_on_disk(Device device, const std::string& question) {
  const std::string builds = build_of(reinterpret_cast<const void*>(&find_verdict)) +
                             build_of(reinterpret_cast<const void*>(&at::show_config));
  if (!device.is_cuda()) return c10::str(builds, at::get_cpu_capability(), '\n', question);
  return c10::str(builds, cuda::device_name(device.index), ' ', at::Context::versionCuDNN(), '\n', question);
}

std::string key_in_memory(Device device, const std::string& question) {
  return std::to_string(device.index) + ' ' + question;
}

void print_layout(std::ostream& text, const View& view, int64_t row) {
  size_t first = view.sizes.size();
  int64_t elements = 1;
  while (first > 0 && elements < row) elements *= view.sizes[--first];
  if (elements != row || view.strides != contiguous_strides(view.sizes)) first = 0;
  text << ' ' << int{view.native_type} << '/' << view.sizes.size() << c10::IntArrayRef(view.sizes).slice(first)
       << c10::IntArrayRef(view.strides).slice(first);
}

}  // namespace

std::optional<int> find_verdict(Device device, const std::string& question) {
  Verdicts& all = verdicts();
  if (const std::lock_guard lock(all.mutex); const auto* known = all.remembered.find(key_in_memory(device, question))) {
    return *known;
  }
  if (thread_effort() == Effort::ReadyOnly) return std::nullopt;
  const std::optional<std::string> stored = all.stored.read(key_on_disk(device, question));
  int verdict = 0;
  const bool is_stored =
      stored && std::from_chars(stored->data(), stored->data() + stored->size(), verdict).ec == std::errc();
  const std::lock_guard lock(all.mutex);
  if (const auto* kept_meanwhile = all.remembered.find(key_in_memory(device, question))) return *kept_meanwhile;
  return all.remembered.put(key_in_memory(device, question), is_stored ? std::optional(verdict) : std::nullopt);
}

void keep_verdict(Device device, const std::string& question, int verdict) {
  Verdicts& all = verdicts();
  if (verdict >= 0) all.stored.write(key_on_disk(device, question), std::to_string(verdict));
  const std::lock_guard lock(all.mutex);
  all.remembered.put(key_in_memory(device, question), verdict);
}

std::string question_about(const Op& op, int64_t row) {
  const AtenCall& call = aten_call(op);
  std::ostringstream text;
  text.precision(std::numeric_limits<double>::max_digits10);
  text << op.name << ' ' << (call.algorithm ? call.algorithm->name : "") << call.mode.excluded.raw_repr();
  for (const AtenCall::Hole& hole : call.holes) text << ' ' << hole.position << c10::ArrayRef<int>(hole.args);
  for (const c10::IValue& value : call.arguments) {
    const bool is_number = value.isTensor() && value.toTensor().defined();
    text << ' ' << (is_number ? c10::IValue(value.toTensor().item()) : value);
  }
  for (const View& view : op.args) print_layout(text, view, row);
  for (const View& view : op.results) text << ' ' << (view.buffer < 0 ? -1 : int{view.native_type});
  return text.str();
}

}  // namespace respool

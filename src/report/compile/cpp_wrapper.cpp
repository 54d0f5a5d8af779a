#include "report/compile/cpp_wrapper.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/names.h"
#include "report/io/text.h"

namespace respool::report {
namespace {

// Torch's C interface has its ops under the name of a device, a few without one, and many functions that do no work.
bool is_shim_of_op(std::string_view name) {
  constexpr std::string_view kShim = "aoti_torch_";
  if (!name.starts_with(kShim) || has_any(name, {"_guard", "_stream", "_caching_"})) return false;
  name.remove_prefix(kShim.size());
  return is_one_of(name.substr(0, name.find('_')), {"cpu", "cuda", "xpu", "mps", "mtia", "aten", "scatter"}) ||
         name.ends_with("mm_out") || name.starts_with("_scaled_") ||
         is_one_of(name, {"convolution", "copy_", "index_put_out", "proxy_executor_call_function", "call_dispatcher"});
}

class WrapperReader {
 public:
  explicit WrapperReader(std::string_view source) : lines_(lines_of(source)) {}

  // Kernels are defined after the entry too.
  GeneratedCode run() {
    size_t entry = lines_.size();
    for (size_t at = 0; at < lines_.size(); ++at) {
      const std::string_view line = lines_[at];
      if (line.starts_with("void AOTInductorModel::run_impl(") || line.starts_with("void inductor_entry_impl(") ||
          has_any(line, {" AOTInductorModel::run_impl_minimal_arrayref_interface<"})) {
        entry = std::min(entry, at);
      } else if (line.starts_with("static inline void call_")) {
        define(leading_name(line.substr(line.find("call_"))), "triton", at);
      } else if (line.starts_with("extern \"C\"") ||
                 (line.starts_with("void ") && at > 0 && trimmed(lines_[at - 1]) == "extern \"C\"")) {
        define(text_between(line, "void ", "("), "cpp", at);
      }
    }
    code_.has_entry = entry < lines_.size();
    for (size_t at = entry + 1; at < lines_.size() && !lines_[at].starts_with('}'); ++at) read_statement(at);
    return std::move(code_);
  }

 private:
  void define(std::string_view name, std::string_view kind, size_t first) {
    if (name.empty()) return;
    KernelLaunch& kernel = kernels_[name];
    kernel.kind = kind;
    size_t at = std::max(first, scanned_);
    while (at < lines_.size() && !has_any(lines_[at], {"{", ";"})) ++at;
    const bool has_body = at < lines_.size() && has_any(lines_[at], {"{"});
    while (has_body && at < lines_.size() && !lines_[at].starts_with('}')) ++at;
    scanned_ = at;
    if (!has_body || at == lines_.size()) return;
    kernel.first_line = static_cast<int>(first) + 1;
    kernel.last_line = static_cast<int>(at) + 1;
  }

  void read_statement(size_t at) {
    constexpr std::string_view kCheck = "AOTI_TORCH_ERROR_CODE_CHECK(";
    std::string_view text = trimmed(lines_[at]);
    if (text.starts_with("//")) return read_launch_comment(text, next_);
    if (text.starts_with(kCheck)) text.remove_prefix(kCheck.size());
    const std::string_view callee = leading_name(text);
    if (const auto found = kernels_.find(callee); found != kernels_.end()) {
      const KernelLaunch& kernel = found->second;
      std::tie(next_.first_line, next_.last_line) = std::tie(kernel.first_line, kernel.last_line);
      add_launch(kernel.kind == "triton" ? callee.substr(callee.find('_') + 1) : callee, kernel.kind, at);
    } else if (callee == "launchKernel") {  // before Triton's kernels had a function each
      const std::string_view kernel = text_between(text, "(", ",");
      add_launch(kernel.substr(kernel.rfind('.') + 1), "triton", at);
    } else if (callee.starts_with("kernels.") && text.substr(callee.size()).starts_with('(')) {
      add_launch(callee.substr(callee.find('.') + 1), "cuda", at);
    } else if (is_shim_of_op(callee)) {
      add_launch(callee, "extern", at);
    } else if (callee == "RAIIPyObject" && has_any(text, {"PyObject_CallObject("})) {
      add_launch("PyObject_CallObject", "extern", at);
    } else if (callee == "aoti_torch_empty_strided") {
      add_buffer(comma_list(text_between(text, "(", "));")));
    } else if (has_any(text, {"[] = {"})) {
      arrays_[text_between(text, "int64_t ", "[")] = text_between(text, "{", "}");
    }
  }

  void add_launch(std::string_view name, std::string_view kind, size_t at) {
    next_.name = name;
    next_.kind = kind;
    next_.function = "call";
    next_.line = static_cast<int>(at) + 1;
    code_.launches.push_back(std::exchange(next_, {}));
  }

  // (2, int_array_0, int_array_1, cached_torch_dtype_float32, cached_torch_device_type_cpu, 0, &buf0_handle)
  void add_buffer(const std::vector<std::string>& arguments) {
    if (arguments.size() != 7) return;
    const auto sizes = arrays_.find(arguments[1]);
    std::vector<std::string> shape = comma_list(sizes == arrays_.end() ? "" : sizes->second);
    for (std::string& size : shape) {
      if (size.find_first_not_of("0123456789L") == std::string::npos) std::erase(size, 'L');
    }
    code_.buffers.push_back(temporary_buffer(text_between(arguments[6], "&", "_handle"),
                                             text_between(arguments[3], "dtype_", " "), std::move(shape)));
  }

  std::vector<std::string_view> lines_;
  std::map<std::string_view, KernelLaunch> kernels_;
  std::map<std::string_view, std::string_view, std::less<>> arrays_;
  size_t scanned_ = 0;  // by `define`, which so stays linear in damaged code
  GeneratedCode code_;
  KernelLaunch next_;
};

}  // namespace

GeneratedCode read_cpp_wrapper(std::string_view source) { return WrapperReader(source).run(); }

}  // namespace respool::report

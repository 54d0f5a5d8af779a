#include "kernels/cuda_source.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>

#include "cuda/kernel_cache.h"
#include "kernels/cuda_layout.h"
#include "kernels/cuda_math.h"

namespace respool {
namespace {

constexpr int64_t kWidestAccess = 16;  // bytes
constexpr int64_t kThreadsPerBlock = 128;

// The accesses to one buffer that move alike from thread to thread, and so can share wide loads or stores.
struct Window {
  BufferId buffer;
  DType dtype;
  Dims strides;  // over the threads' dimensions
  bool is_store;
  int64_t width;                                       // elements in the widest access that is aligned for every thread
  int64_t base = std::numeric_limits<int64_t>::max();  // the element that its pointer parameter points at
  std::map<int64_t, std::string> elements;             // position in the first thread -> name of the value
};

class Generator {
 public:
  Generator(Kernel kernel, std::span<const Buffer> buffers) : kernel_(std::move(kernel)), buffers_(buffers) {
    const size_t unrolled = arrange_for_cuda(kernel_);
    thread_dims_ = kernel_.sizes.size() - unrolled;
    for (size_t d = 0; d < kernel_.sizes.size(); ++d) (d < thread_dims_ ? threads_ : lanes_) *= kernel_.sizes[d];
    kernel_.for_each_access([&](const Access& access) {
      wide_index_ |= extent(kernel_.sizes, access.strides) > std::numeric_limits<int32_t>::max();
    });
  }

  CudaKernel generate() {
    place_accesses();
    emit_indices();
    for (size_t w = 0; w < windows_.size(); ++w) {
      if (!windows_[w].is_store) emit_loads(w);
    }
    for (size_t n = 0; n < kernel_.nodes.size(); ++n) emit_node(n);
    for (size_t w = 0; w < windows_.size(); ++w) {
      if (windows_[w].is_store) emit_stores(w);
    }
    result_.threads = kThreadsPerBlock;
    result_.blocks = (threads_ + kThreadsPerBlock - 1) / kThreadsPerBlock;
    result_.source =
        fmt::format("{}extern \"C\" __global__ void __launch_bounds__({}) {}({}) {{\n{}}}\n", cuda_prelude(),
                    kThreadsPerBlock, cuda::kEntryPoint, fmt::join(parameters_, ", "), body_);
    return std::move(result_);
  }

 private:
  template <typename... Args>
  void line(fmt::format_string<Args...> format, Args&&... args) {
    body_ += "  " + fmt::format(format, std::forward<Args>(args)...) + "\n";
  }

  Window& window_of(const Access& access, bool is_store) {
    const Dims strides(access.strides.begin(), access.strides.begin() + static_cast<std::ptrdiff_t>(thread_dims_));
    for (Window& window : windows_) {
      if (window.buffer == access.buffer && window.dtype == access.dtype && window.is_store == is_store &&
          window.strides == strides) {
        return window;
      }
    }
    const int64_t aligned = std::min<int64_t>(kWidestAccess, buffers_[access.buffer].alignment);
    int64_t width = std::max<int64_t>(1, aligned / size_of(access.dtype));
    for (int64_t stride : strides) width = std::gcd(width, stride);
    return windows_.emplace_back(Window{access.buffer, access.dtype, strides, is_store, width});
  }

  int64_t position(const Access& access, int64_t lane) const {
    int64_t at = access.offset;
    for (size_t d = kernel_.sizes.size(); d-- > thread_dims_; lane /= kernel_.sizes[d]) {
      at += lane % kernel_.sizes[d] * access.strides[d];
    }
    return at;
  }

  std::string name(int node, int64_t lane) const {
    if (node < 0) return "";
    if (kernel_.nodes[node].code == Opcode::Constant) return fmt::format("c{}", node);
    return fmt::format("v{}_{}", node, lane);
  }

  void place_accesses() {
    for (int64_t lane = 0; lane < lanes_; ++lane) {
      for (const Access& load : kernel_.loads()) window_of(load, false).elements[position(load, lane)];
      for (const Store& store : kernel_.stores) {
        window_of(store.access, true).elements[position(store.access, lane)] =
            to_memory(store.access.dtype, name(store.node, lane));
      }
    }
    for (size_t w = 0; w < windows_.size(); ++w) {
      Window& window = windows_[w];
      window.base = window.elements.begin()->first / window.width * window.width;
      parameters_.push_back(fmt::format("{}{}* p{}", window.is_store ? "" : "const ", memory_type(window.dtype), w));
      result_.pointers.push_back({window.buffer, window.base * size_of(window.dtype)});
    }
  }

  void emit_indices() {
    const char* index = wide_index_ ? "unsigned long long" : "unsigned";
    line("{0} rest = ({0})blockIdx.x * {1} + threadIdx.x;", index, kThreadsPerBlock);
    line("if (rest >= {}) return;", threads_);
    for (size_t d = thread_dims_; d-- > 1;) {
      line("const {0} i{1} = rest % {2}u; rest /= {2}u;", index, d, kernel_.sizes[d]);
    }
    if (thread_dims_ > 0) line("const {} i0 = rest;", index);
    for (size_t w = 0; w < windows_.size(); ++w) {
      std::vector<std::string> terms;
      for (size_t d = 0; d < thread_dims_; ++d) {
        const int64_t stride = windows_[w].strides[d];
        if (stride != 0 && kernel_.sizes[d] > 1) terms.push_back(fmt::format("i{} * {}u", d, stride));
      }
      if (!terms.empty()) line("p{} += {};", w, fmt::join(terms, " + "));
    }
  }

  // One load for each aligned group that holds wanted elements, as narrow as covers them. It may read elements
  // between and beside those, which cannot fault because it is aligned.
  void emit_loads(size_t w) {
    Window& window = windows_[w];
    for (auto first = window.elements.begin(); first != window.elements.end();) {
      const auto end = window.elements.lower_bound((first->first / window.width + 1) * window.width);
      int64_t count = 1;
      while (first->first / count != std::prev(end)->first / count) count *= 2;
      const int64_t start = first->first / count * count;
      const std::string pack = fmt::format("l{}_{}", w, start - window.base);
      line("const auto {} = *(const Pack<{}, {}>*)(p{} + {});", pack, memory_type(window.dtype), count, w,
           start - window.base);
      for (; first != end; ++first) first->second = fmt::format("{}.at[{}]", pack, first->first - start);
    }
  }

  void emit_stores(size_t w) {
    const Window& window = windows_[w];
    for (auto next = window.elements.begin(); next != window.elements.end();) {
      const int64_t start = next->first;
      int64_t count = std::gcd(window.width, start);
      while (std::distance(next, window.elements.lower_bound(start + count)) < count) count /= 2;
      std::vector<std::string> values;
      for (int64_t i = 0; i < count; ++i, ++next) values.push_back(next->second);
      line("*(Pack<{0}, {1}>*)(p{2} + {3}) = Pack<{0}, {1}>{{{{{4}}}}};", memory_type(window.dtype), count, w,
           start - window.base, fmt::join(values, ", "));
    }
  }

  void emit_node(size_t n) {
    const Node& node = kernel_.nodes[n];
    const int id = static_cast<int>(n);
    if (node.code == Opcode::Constant) {
      parameters_.push_back(fmt::format("{} {}", register_type(node.dtype), name(id, 0)));
      result_.constants.push_back(node.bits);
      return;
    }
    for (int64_t lane = 0; lane < lanes_; ++lane) {
      const std::string value =
          node.code == Opcode::Load
              ? to_register(node.dtype, window_of(node.access, false).elements.at(position(node.access, lane)))
              : cuda_expression(node, kernel_.nodes[node.in[0]].dtype,
                                {name(node.in[0], lane), name(node.in[1], lane), name(node.in[2], lane)});
      line("const {} {} = {};", register_type(node.dtype), name(id, lane), value);
    }
  }

  Kernel kernel_;
  std::span<const Buffer> buffers_;
  size_t thread_dims_ = 0;
  int64_t threads_ = 1;
  int64_t lanes_ = 1;
  bool wide_index_ = false;
  std::vector<Window> windows_;
  std::vector<std::string> parameters_;
  std::string body_;
  CudaKernel result_;
};

}  // namespace

CudaKernel generate_cuda(Kernel kernel, std::span<const Buffer> buffers) {
  return Generator(std::move(kernel), buffers).generate();
}

}  // namespace respool

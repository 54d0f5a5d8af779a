#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>

#include "kernels/cuda/codegen.h"
#include "kernels/cuda/layout.h"

namespace respool {

// A value for each element of each trip's vector.
using ElementValues = std::vector<std::string>;

// Writes a CUDA kernel's loads and stores, as wide as their alignment allows. What a thread has loaded or stored stays
// in its registers for later stages, and where they must go through memory instead they get a barrier.
// The source that it writes uses `t`, the thread's place in its row, and `first`, the first unit of the round.
class CudaMemory {
 public:
  // Stores to the `elided` buffers are kept in registers alone.
  CudaMemory(const CudaLayout& layout, std::span<const Buffer> buffers, std::set<BufferId> elided, std::string& body);

  // Loads those of a stage's operands that are not at hand, other than from the `skipped` buffers.
  void load(size_t stage, const std::set<BufferId>& skipped = {});
  std::string value(size_t stage, const Access& load, int64_t trip, int64_t item);

  // Says that a bfloat16 value is a float32 one, rounded. A store then rounds two of those with one instruction.
  void note_rounding(const std::string& value, const std::string& source) { unrounded_[value] = source; }

  // Does all of a stage's stores. `values` has an entry for each.
  void store(size_t stage, const std::vector<ElementValues>& values);

  // Between the threads of a row.
  void barrier();
  // The barrier that a stage would need on its way, for one that runs in a loop which threads leave one by one.
  void order_before(size_t stage);

  // Where a load of the first stage starts: in the first row before `pointer_set_up`, and in the thread's own after it.
  std::string start_of(const Access& load);

  // The address of the row that a cluster reduces. The last stage then finds that row in shared memory.
  std::string keep_row();

  // What the last stage reads and nothing writes, and of which a row needs so little that a block can copy it in one
  // go, such as the weights of a group's channels. The pointer may be moved to such a copy.
  struct Table {
    std::string pointer;
    DType dtype;
    int64_t length;
  };
  std::vector<Table> tables();

  // The unit that a thread takes on a trip, and "if (...) " if it may have none.
  std::string unit(int64_t trip) const;
  std::string guard(size_t stage, int64_t trip) const;

  const char* index_type() const { return wide_ ? "unsigned long long" : "unsigned"; }
  // Moves each pointer to its row, whose indices are `i0`, `i1` and so on.
  std::string pointer_set_up(const std::function<std::string(int64_t)>& spell_stride) const;
  void add_parameters(std::vector<std::string>& declarations, CudaKernel& kernel) const;
  // The elided buffers that a stage had to load all the same.
  const std::set<BufferId>& missed() const { return missed_; }

 private:
  using Element = std::pair<int64_t, int64_t>;  // a trip, and a position for the first unit of the first row
  using Elements = std::map<Element, std::string>;

  // The accesses to one buffer that move alike from thread to thread, and so can share wide loads or stores.
  struct Window {
    BufferId buffer;
    DType dtype;
    Dims row_strides;
    Dims unit_sizes;  // empty if all threads of a row touch the same elements
    Dims unit_strides;
    int64_t width = 1;  // elements in the widest access that is aligned for every thread
    int64_t base = 0;   // the element that its pointer parameter points at
    bool used = false;
    Elements held;  // in registers
  };

  size_t window_of(size_t stage, const Access& access);
  Element element(size_t stage, size_t window, const Access& access, int64_t trip, int64_t item) const;
  std::string address(size_t window, Element at);
  std::string kept_address(size_t stage, size_t window, Element at, int64_t count) const;
  void emit_loads(size_t stage, size_t window, Elements wanted);
  std::string packed(DType dtype, const ElementValues& elements) const;
  void emit_stores(size_t stage, size_t window, const Elements& values);
  void note_access(size_t stage, const Window& window, bool is_store);

  const CudaLayout& layout_;
  std::span<const Buffer> buffers_;
  std::set<BufferId> elided_;
  std::set<BufferId> missed_;
  std::string& body_;
  bool wide_ = false;
  int packs_ = 0;
  std::vector<Window> windows_;
  std::optional<size_t> kept_window_;
  std::map<std::string, std::string> unrounded_;
  std::set<std::tuple<BufferId, size_t, bool>> unordered_;  // buffer, stage, is a store: accesses since the barrier
};

}  // namespace respool

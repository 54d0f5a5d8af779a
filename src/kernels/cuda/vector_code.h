#pragma once

#include <functional>
#include <span>
#include <string>

#include "kernels/cuda/codegen.h"

namespace respool {

// The CUDA source of a pointwise kernel over a matrix, for one vector of one row. Loading comes apart from computing,
// so that a thread can do other work in between. The code sees `row`, `column`, the loaded `fields` and `sums`.
class VectorCode {
 public:
  // Gives the expression for a node's pointer or constant, or for a store's pointer.
  struct Names {
    std::function<std::string(size_t node)> node;
    std::function<std::string(size_t store)> store;
  };

  // `twins` differ from the first only in their buffers, offsets, constants and rows, and the code suits them all.
  // `prefix` tells its fields from another's.
  VectorCode(std::vector<const Kernel*> twins, int64_t rows, int width, std::span<const Buffer> buffers,
             std::string prefix, const Names& names);

  std::string fields;    // declarations
  std::string requests;  // bring what the loads will need into L2
  std::string loads;     // fill the fields
  std::string compute;   // makes the values
  std::string stores;    // after that
  int registers = 0;     // of the fields

  // After `compute`: the two 16-bit values of the first store from `element` on, as one word.
  std::string pair(int element) const;

 private:
  // Where a loaded value is.
  struct Held {
    std::string word;
    int byte = 0;
  };

  std::string index(const Access& access) const;
  int alignment(const std::function<const Access&(const Kernel&)>& pick) const;
  void load(size_t node, const std::string& pointer);
  std::string expression(size_t node, int element) const;
  void store(size_t store, const std::string& pointer);

  std::vector<const Kernel*> twins_;
  const Kernel& kernel_;
  size_t row_rank_;
  int width_;
  std::span<const Buffer> buffers_;
  std::string prefix_;
  std::vector<std::vector<std::string>> values_;  // by node and element
  std::vector<std::vector<Held>> held_;           // likewise
};

}  // namespace respool

#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <vector>

#include "frontend/cpython/python.h"

namespace c10 {
struct StorageImpl;
struct TensorImpl;
}  // namespace c10

namespace respool {

// For many tensors, a quick check of their class, their `__dict__` and all that `append_layout` and `append_location`
// read. A model has thousands of weights but few layouts, so a weight's row holds only addresses.
class TensorProbes {
 public:
  // False, with nothing added, if some of that is not in plain memory.
  bool add(PyObject* tensor);

  // Puts the tensors in the order in which they lie in memory.
  void sort();

  // The Python objects must be alive.
  bool hold() const;

 private:
  static constexpr size_t kMaxDimensions = 5;  // a TensorImpl has room for so many in itself

  struct Layout {
    PyTypeObject* type;
    ptrdiff_t dict_offset;  // from the object
    uint64_t keys;
    uint64_t element;  // the dtype and the device
    int64_t storage_offset;
    size_t rank;
    bool requires_grad;
    std::array<int64_t, kMaxDimensions> sizes;
    std::array<int64_t, kMaxDimensions> strides;
    auto operator<=>(const Layout&) const = default;  // NOLINT(modernize-use-nullptr): the 0 is the compiler's
  };

  struct Row {
    PyObject* object;
    PyObject* dict;
    const c10::TensorImpl* impl;
    const c10::StorageImpl* storage;
    const void* autograd;
    const void* address;
    size_t layout;
  };

  void prefetch(const Row& row) const;
  bool holds(const Row& row) const;

  std::vector<Row> rows_;
  std::vector<Layout> layouts_;
  std::map<Layout, size_t> layout_index_;
};

}  // namespace respool

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "weights/element_type.h"
#include "weights/file.h"

namespace respool::weights {

struct Companions;

// Where a part of a stored tensor lies in the whole.
struct Cut {
  size_t axis = 0;
  int64_t start = 0;
  uint64_t run = 0;     // so many bytes of the part lie together
  uint64_t stride = 0;  // from one run to the next
};

struct StoredTensor {
  std::string name;
  const ElementType* type = nullptr;
  std::vector<int64_t> shape;  // in values, however they are packed
  const File* file = nullptr;
  uint64_t offset = 0;  // from the start of the file, or of `memory`
  uint64_t bytes = 0;
  const char* memory = nullptr;     // in place of the file. Whoever has unpickled it keeps it until the load is over.
  std::string former_name;          // the file's, if it was renamed
  std::vector<int64_t> file_shape;  // if a GGUF file has folded the values into rows that suit its blocks
  std::optional<Cut> cut;
  std::shared_ptr<const Companions> companions;  // if its values may be quantised

  const std::string& name_in_file() const { return former_name.empty() ? name : former_name; }
  // Whether its bytes are those of the file from `offset` on.
  bool is_verbatim() const { return !memory && (!cut || cut->run == bytes); }

  // Reads `count` of the tensor's bytes, starting at `first`.
  void read(uint64_t first, uint64_t count, char* to) const;
  // "F32 [2, 3]"
  std::string layout() const;
  // The bytes that its type and shape take. Throws if those are too many, or not whole.
  uint64_t bytes_needed() const;
  // As `torch.narrow`, and without reading.
  StoredTensor narrowed(size_t axis, int64_t start, int64_t length) const;
  // Throws an Error that names the file and the tensor.
  [[noreturn]] void fail(std::string_view cause) const;
};

// Whether two tensors have the same type, shape and bytes.
bool same_contents(const StoredTensor& a, const StoredTensor& b);

// A shape with its last size in bytes, or none if a row does not end with a block.
std::optional<std::vector<int64_t>> shape_in_bytes(const ElementType& type, std::vector<int64_t> shape);

// Sorts a file's tensors by offset, and checks that they fill it from `start` on, each padded to `alignment`.
void check_tiling(const File& file, std::vector<StoredTensor>& tensors, uint64_t start, uint64_t alignment = 1);

}  // namespace respool::weights

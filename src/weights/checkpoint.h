#pragma once

#include <deque>
#include <filesystem>

#include "weights/format.h"

namespace respool::weights {

// The tensors of a safetensors file, of an index's shards, or of a Hugging Face folder. Opening checks every header
// and reads no values. Tensors can be read at any later time, in any order, from any thread.
class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& path);
  Checkpoint(const Checkpoint&) = delete;
  Checkpoint& operator=(const Checkpoint&) = delete;

  // The single file, or the index.
  const std::string& path() const { return files_.front().path(); }
  // Each name occurs once.
  const std::vector<StoredTensor>& tensors() const { return tensors_; }

 private:
  void open_shards(const File& index, const std::filesystem::path& folder);

  std::deque<File> files_;
  std::vector<StoredTensor> tensors_;
};

// Whether two tensors have the same type, shape and bytes.
bool same_contents(const StoredTensor& a, const StoredTensor& b);

}  // namespace respool::weights

#pragma once

#include <deque>
#include <filesystem>
#include <functional>
#include <map>

#include "weights/stored_tensor.h"

namespace respool::weights {

// Lists the tensors of a file that torch.save wrote, which takes Python.
using Unpickler = std::function<std::vector<StoredTensor>(const File&)>;

// The tensors of a file, of an index's shards, or of a Hugging Face folder. Opening checks every header and reads no
// values. Tensors can be read at any later time, in any order, from any thread.
class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& path, const Unpickler& unpickle = nullptr);
  Checkpoint(const Checkpoint&) = delete;
  Checkpoint& operator=(const Checkpoint&) = delete;

  // The single file, or the index.
  const std::string& path() const { return files_.front().path(); }
  // Each name occurs once.
  const std::vector<StoredTensor>& tensors() const { return tensors_; }

  // These three replace the tensors, so they come before any pointer to one is kept.

  // Leaves out the tensors that get no name.
  void rename(const std::map<std::string, std::string>& names);
  // Keeps the tensors below the prefix, without it.
  void descend(std::string_view prefix);
  // Cuts tensors as `torch.chunk` does. By name: the axis, and a name for each part.
  using Chunks = std::map<std::string, std::pair<size_t, std::vector<std::string>>>;
  void chunk(const Chunks& chunks);

 private:
  void open_shards(const File& index, const std::filesystem::path& folder, const Unpickler& unpickle);
  void replace(std::vector<StoredTensor> tensors);

  std::deque<File> files_;
  std::vector<StoredTensor> tensors_;
};

}  // namespace respool::weights

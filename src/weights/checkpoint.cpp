#include "weights/checkpoint.h"

#include <fmt/format.h>
#include <strings.h>

#include <algorithm>

#include "weights/error.h"
#include "weights/folder.h"
#include "weights/gguf.h"
#include "weights/safetensors.h"
#include "weights/scales.h"

namespace respool::weights {
namespace {

namespace fs = std::filesystem;

// A zip archive or a bare pickle. Where safetensors begin alike, the rest of their header's length is zeros.
bool is_torch_save(std::string_view start) {
  const bool is_pickle = start.size() > 1 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5;
  return (is_pickle || start.starts_with("PK\x03\x04")) && start.find_first_not_of('\0', 4) != start.npos;
}

// By its first bytes, whatever it is called.
std::vector<StoredTensor> tensors_in(const File& file, const Unpickler& unpickle) {
  const std::string start = file.text(0, std::min<uint64_t>(file.size(), 8));
  if (start.starts_with("GGUF")) return read_gguf(file);
  if (!is_torch_save(start)) return read_safetensors(file);
  if (!unpickle) file.fail("it is a torch.save file, which takes Python. Convert it with safetensors.torch.save_file");
  std::vector<StoredTensor> tensors = unpickle(file);
  file.check_path();
  return tensors;
}

StoredTensor named(StoredTensor tensor, std::string name) {
  tensor.former_name = tensor.name_in_file();
  tensor.name = std::move(name);
  return tensor;
}

}  // namespace

Checkpoint::Checkpoint(const fs::path& path, const Unpickler& unpickle) {
  std::error_code ignored;  // opening reports it
  const bool is_folder = fs::is_directory(path, ignored);
  const File& file = files_.emplace_back(is_folder ? find_checkpoint(path) : path);
  if (strcasecmp(fs::path(file.path()).extension().c_str(), ".json") == 0) {
    // As in transformers, even if a config names an index further down.
    open_shards(file, is_folder ? path : path.parent_path(), unpickle);
  } else {
    tensors_ = tensors_in(file, unpickle);
  }
  link_companions(tensors_);
}

void Checkpoint::open_shards(const File& index, const fs::path& folder, const Unpickler& unpickle) {
  const std::map<std::string, std::string> shard_of = read_index(index);
  std::map<std::string, std::string> one_tensor_of;  // by shard
  for (const auto& [name, shard] : shard_of) one_tensor_of.emplace(shard, name);

  std::map<std::string, const File*> found;
  for (const auto& [shard, example] : one_tensor_of) {
    try {
      files_.emplace_back(folder / shard);
    } catch (const Error& error) {
      std::error_code ignored;
      const bool is_missing = fs::status(folder / shard, ignored).type() == fs::file_type::not_found;
      throw Error(fmt::format("{}: tensor {}: its shard {}: {}", index.path(), example,
                              is_missing ? "is missing" : "cannot be read", error.what()));
    }
    // The index decides between copies of a tensor. One that it does not list counts too, as in transformers.
    for (StoredTensor& tensor : tensors_in(files_.back(), unpickle)) {
      const auto listed = shard_of.find(tensor.name);
      if (listed != shard_of.end() && listed->second != shard) continue;
      const auto [first, is_new] = found.emplace(tensor.name, tensor.file);
      if (!is_new) tensor.fail(fmt::format("{} holds it too, and the index names neither", first->second->path()));
      tensors_.push_back(std::move(tensor));
    }
  }
  for (const auto& [name, shard] : shard_of) {
    if (!found.contains(name)) throw Error(fmt::format("{}: tensor {}: it is not in {}", index.path(), name, shard));
  }
}

void Checkpoint::rename(const std::map<std::string, std::string>& names) {
  std::vector<StoredTensor> kept;
  for (const StoredTensor& tensor : tensors_) {
    if (const auto name = names.find(tensor.name); name != names.end()) kept.push_back(named(tensor, name->second));
  }
  replace(std::move(kept));
}

void Checkpoint::descend(std::string_view prefix) {
  std::vector<StoredTensor> kept;
  for (const StoredTensor& tensor : tensors_) {
    if (tensor.name.starts_with(prefix)) kept.push_back(named(tensor, tensor.name.substr(prefix.size())));
  }
  replace(std::move(kept));
}

void Checkpoint::chunk(const Chunks& chunks) {
  std::vector<StoredTensor> all;
  for (const StoredTensor& tensor : tensors_) {
    const auto found = chunks.find(tensor.name);
    if (found == chunks.end()) {
      all.push_back(tensor);
      continue;
    }
    const auto& [axis, names] = found->second;
    const int64_t size = tensor.shape.at(axis);
    int64_t start = 0;
    for (const std::string& name : names) {
      const int64_t length = std::min((size - 1) / std::ssize(names) + 1, size - start);
      all.push_back(named(tensor.narrowed(axis, start, length), name));
      start += length;
    }
  }
  replace(std::move(all));
}

void Checkpoint::replace(std::vector<StoredTensor> tensors) {
  std::map<std::string_view, const StoredTensor*> by_name;
  for (const StoredTensor& tensor : tensors) {
    const auto [first, is_new] = by_name.emplace(tensor.name, &tensor);
    if (!is_new) tensor.fail(fmt::format("{} is to be read as {} too", first->second->name_in_file(), tensor.name));
  }
  tensors_ = std::move(tensors);
}

}  // namespace respool::weights

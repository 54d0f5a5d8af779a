// Any bytes are either refused with an Error, or give tensors that lie apart in the file, and can be cut and unpacked.

#include <cstdlib>

#include "core/support/safetensors_files.h"
#include "core/support/scratch_folder.h"
#include "weights/blocks.h"
#include "weights/checkpoint.h"
#include "weights/error.h"

namespace respool::weights {
namespace {

void require(bool holds) {
  if (!holds) std::abort();
}

void unpack_all(const ElementType& type, std::span<const char> bytes) {
  if (!can_unpack(type)) return;
  const size_t blocks = bytes.size() / (type.bits / 8);
  const std::vector<char> exact(bytes.data(), bytes.data() + blocks * (type.bits / 8));  // so that ASan sees its end
  std::vector<float> values(blocks * type.block);
  unpack(type, exact, values.data());
}

void read_all(const StoredTensor& tensor) {
  require(tensor.bytes == tensor.bytes_needed());
  std::vector<char> bytes(tensor.bytes);
  tensor.read(0, tensor.bytes, bytes.data());
  unpack_all(*tensor.type, bytes);
}

void check_file(const std::filesystem::path& path) {
  const Checkpoint checkpoint(path);
  uint64_t end = 0;
  for (const StoredTensor& tensor : checkpoint.tensors()) {
    require(end <= tensor.offset && tensor.offset <= tensor.file->size());
    require(tensor.bytes <= tensor.file->size() - tensor.offset);
    end = tensor.offset + tensor.bytes;
    read_all(tensor);
  }
  for (const StoredTensor& tensor : checkpoint.tensors()) {
    for (size_t axis = 0; axis < tensor.shape.size(); ++axis) {
      read_all(tensor.narrowed(axis, tensor.shape[axis] / 2, tensor.shape[axis] / 2));
    }
  }
}

}  // namespace
}  // namespace respool::weights

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace respool;
  static const testing::ScratchFolder folder;
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  const std::filesystem::path path = folder.path / "model.gguf";
  std::filesystem::remove(path);
  testing::write_file(path, input);
  try {
    weights::check_file(path);
  } catch (const weights::Error& error) {
    weights::require(std::string_view(error.what()).starts_with(path.string()));
  }
  // Mutations rarely keep a file whole, so its last byte also names a type as which all of it is unpacked.
  if (const auto* type = size > 0 ? weights::gguf_type(data[size - 1]) : nullptr) weights::unpack_all(*type, input);
  return 0;
}

// Any bytes are either refused with an Error, or give tensors that tile the file and can be read.

#include <cstdlib>

#include "core/support/safetensors_files.h"
#include "core/support/scratch_folder.h"
#include "weights/checkpoint.h"
#include "weights/error.h"
#include "weights/names.h"
#include "weights/scales.h"

namespace respool::weights {
namespace {

void require(bool holds) {
  if (!holds) std::abort();
}

void check_scale(const StoredTensor& tensor) {
  const Scale* scale = scale_for(tensor, *element_type("F32"), {});
  if (!scale) return;
  const std::vector<float> factors(scale->tensor.bytes / (scale->tensor.type->bits / 8), 2);
  std::vector<float> values(tensor.bytes, 1);
  apply_scale(tensor, *scale, factors, 0, values);
  for (const float value : values) require(value == 2);
}

void check_tensors(const Checkpoint& checkpoint) {
  std::vector<std::string> names;
  const StoredTensor* previous = nullptr;
  for (const StoredTensor& tensor : checkpoint.tensors()) {
    require(tensor.offset <= tensor.file->size() && tensor.bytes <= tensor.file->size() - tensor.offset);
    require(!previous || previous->file != tensor.file || previous->offset + previous->bytes <= tensor.offset);
    require(same_contents(tensor, tensor));
    names.push_back(tensor.name);
    previous = &tensor;
  }
  const std::vector<const StoredTensor*> matches = match_names(names, checkpoint.tensors(), {.base_model = "a"});
  for (size_t i = 0; i < matches.size(); ++i) require(matches[i] == &checkpoint.tensors()[i]);
  for (const StoredTensor& tensor : checkpoint.tensors()) check_scale(tensor);
}

void try_as(const std::filesystem::path& path, std::string_view contents) {
  std::filesystem::remove(path);
  testing::write_file(path, contents);
  try {
    check_tensors(Checkpoint(path));
  } catch (const Error& error) {
    require(std::string_view(error.what()).starts_with(path.parent_path().string()));
  }
}

}  // namespace
}  // namespace respool::weights

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace respool;
  static const testing::ScratchFolder folder;
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  weights::try_as(folder.path / "raw", input);
  // Mutations rarely keep a header's length right, so the first line is also tried as a header and the rest as data.
  const std::string_view line = input.substr(0, input.find('\n'));
  const std::string_view rest = input.substr(std::min(size, line.size() + 1));
  weights::try_as(folder.path / "shard", testing::safetensors(line, rest));
  weights::try_as(folder.path / "index.json", rest);
  return 0;
}

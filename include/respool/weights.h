#pragma once

#include <ATen/core/Tensor.h>
#include <respool/export.h>

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

// `path` is a safetensors or GGUF file, a sharded index or a Hugging Face folder. One that cannot be read or does not
// fit throws a std::runtime_error that names the file and the tensor, and changes nothing.
namespace respool {

using NamedTensors = std::map<std::string, at::Tensor>;

// The parameters and buffers of a torch::nn::Module.
template <typename Module>
NamedTensors named_state(const Module& module) {
  NamedTensors state;
  for (const auto& item : module.named_parameters()) state.emplace(item.key(), item.value());
  for (const auto& item : module.named_buffers()) state.emplace(item.key(), item.value());
  return state;
}

// Gives the tensors the checkpoint's values, in place, so their views have them too. Each keeps its dtype, strides and
// ties, and its device unless one is given. Meta tensors go to the CPU, and one that has views elsewhere is refused.
// A common prefix is found, and GGUF's blocks and scaled FP8 are unpacked into tensors of wider floats.
// Without `strict`, those that the checkpoint lacks keep their values. Returns the stored names that were not used.
RESPOOL_API std::vector<std::string> load_weights(const NamedTensors& tensors, const std::filesystem::path& path,
                                                  std::optional<c10::Device> device = std::nullopt, bool strict = true);

// All tensors of a checkpoint, as they are stored. GGUF's blocks come as bytes.
RESPOOL_API NamedTensors read_weights(const std::filesystem::path& path, c10::Device device = c10::kCPU);

}  // namespace respool

#include "weights/folder.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "weights/error.h"
#include "weights/format.h"
#include "weights/listing.h"

namespace respool::weights {
namespace {

namespace fs = std::filesystem;

// In each library's own order of preference.
constexpr const char* kUsualNames[] = {"model.safetensors", "model.safetensors.index.json",
                                       "diffusion_pytorch_model.safetensors.index.json",
                                       "diffusion_pytorch_model.safetensors"};

// What those libraries take before any variant.
constexpr const char* kUsualPickles[] = {"pytorch_model.bin", "pytorch_model.bin.index.json",
                                         "diffusion_pytorch_model.bin"};

// A variant's index is called model.safetensors.index.fp16.json or model.safetensors.fp16.index.json.
bool is_index(std::string_view name) {
  return name.ends_with(".json") && name.find(".safetensors.") != name.npos && name.find(".index.") != name.npos;
}

bool is_single_file(std::string_view name) { return name.ends_with(".safetensors"); }

// model-00001-of-00003.safetensors
bool is_shard(std::string_view name) {
  const size_t at = name.rfind("-of-");
  return is_single_file(name) && at != name.npos && name[at + 4] >= '0' && name[at + 4] <= '9';
}

bool is_pickle(std::string_view name) {
  return name.ends_with(".bin") || name.ends_with(".pt") || name.ends_with(".pth") || name.ends_with(".ckpt");
}

// Without hidden files, such as the ._model.safetensors that macOS leaves beside a copy.
std::set<std::string> names_in(const fs::path& folder) {
  std::set<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (std::string name = entry->path().filename(); !name.starts_with('.')) names.insert(std::move(name));
  }
  if (error) throw Error(fmt::format("{}: it cannot be opened: {}", folder.string(), error.message()));
  return names;
}

}  // namespace

fs::path find_checkpoint(const fs::path& folder) {
  const std::set<std::string> names = names_in(folder);
  const auto select = [&](auto wanted) {
    std::vector<std::string> selected;
    std::copy_if(names.begin(), names.end(), std::back_inserter(selected), wanted);
    return selected;
  };
  const auto failure = [&](const std::string& cause) { return Error(folder.string() + ": " + cause); };
  const auto without_adapter = [&](const std::string& name) {
    if (!names.contains("adapter_config.json")) return folder / name;
    throw failure(
        fmt::format("it also holds an adapter, which from_pretrained would add. To do without, pass {}", name));
  };

  if (names.contains("config.json")) {
    if (const auto name = read_named_weights(File(folder / "config.json"))) return without_adapter(*name);
  }
  for (const char* name : kUsualNames) {
    if (names.contains(name)) return without_adapter(name);
  }
  if (names.contains("model_index.json")) {
    const auto components = select([&](const std::string& name) {
      std::error_code ignored;
      return fs::exists(folder / name / "config.json", ignored);
    });
    throw failure("it holds a pipeline. Pass the folder of one of its models: " + listing(components));
  }
  const auto found = select([](auto& name) { return is_index(name) || (is_single_file(name) && !is_shard(name)); });
  for (const char* pickle : kUsualPickles) {
    if (found.empty() || !names.contains(pickle)) continue;
    throw failure(fmt::format("from_pretrained would take its {}, which is not read. Pass a variant instead: {}",
                              pickle, listing(found)));
  }
  if (found.size() == 1) return folder / found[0];
  if (found.size() > 1) throw failure("it holds several checkpoints. Pass one of them: " + listing(found));
  if (const auto shards = select(is_shard); !shards.empty()) {
    throw failure("it holds shards without their .safetensors.index.json: " + listing(shards));
  }
  if (const auto pickles = select(is_pickle); !pickles.empty()) {
    throw failure(
        fmt::format("it holds no safetensors. Convert {} with safetensors.torch.save_file", listing(pickles)));
  }
  throw failure("it holds no .safetensors file and no index");
}

}  // namespace respool::weights

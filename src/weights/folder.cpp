#include "weights/folder.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "weights/error.h"
#include "weights/listing.h"
#include "weights/safetensors.h"

namespace respool::weights {
namespace {

namespace fs = std::filesystem;

// In each library's own order of preference.
constexpr const char* kUsualNames[] = {"model.safetensors", "model.safetensors.index.json",
                                       "diffusion_pytorch_model.safetensors.index.json",
                                       "diffusion_pytorch_model.safetensors"};

// What those libraries take before any variant.
constexpr const char* kUsualPickles[] = {"pytorch_model.bin", "pytorch_model.bin.index.json",
                                         "diffusion_pytorch_model.bin.index.json", "diffusion_pytorch_model.bin"};

// Each format's endings. Safetensors go first, and pickles last, since trainers leave those beside any checkpoint.
const std::vector<std::string_view> kFormats[] = {{".safetensors"}, {".gguf"}, {".bin", ".pt", ".pth", ".ckpt"}};

// A variant's index is called model.safetensors.index.fp16.json or model.safetensors.fp16.index.json.
bool is_index(std::string_view name, std::string_view ending) {
  return name.ends_with(".json") && name.find(std::string(ending) + ".") != name.npos &&
         name.find(".index.") != name.npos;
}

// model-00001-of-00003.safetensors
bool is_shard(std::string_view name, std::string_view ending) {
  const size_t at = name.rfind("-of-");
  return name.ends_with(ending) && at != name.npos && name[at + 4] >= '0' && name[at + 4] <= '9';
}

bool is_whole(std::string_view name, std::string_view ending) {
  return is_index(name, ending) || (name.ends_with(ending) && !is_shard(name, ending));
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
  for (const char* name : kUsualPickles) {
    if (names.contains(name)) return without_adapter(name);
  }
  for (const std::vector<std::string_view>& endings : kFormats) {
    const auto those = [&](auto test) {
      return select([&](const std::string& name) {
        return std::any_of(endings.begin(), endings.end(), [&](std::string_view ending) { return test(name, ending); });
      });
    };
    const std::vector<std::string> found = those(is_whole);
    if (found.size() == 1) return folder / found[0];
    if (found.size() > 1) throw failure("it holds several checkpoints. Pass one of them: " + listing(found));
    if (const auto shards = those(is_shard); !shards.empty()) {
      throw failure(fmt::format("it holds shards without their {}.index.json: {}", endings[0], listing(shards)));
    }
  }
  throw failure("it holds no .safetensors file, no index, and no .gguf, .bin, .pt, .pth or .ckpt file");
}

}  // namespace respool::weights

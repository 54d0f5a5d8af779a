#include "cuda/kernel_cache.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <future>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "cuda/nvrtc.h"

namespace respool::cuda {
namespace {

// Sizes are compiled in, so shapes that keep changing would otherwise fill the host and the device with kernels.
constexpr size_t kMaxIdle = 256;

using Modules = std::map<std::string, std::shared_ptr<Module>>;  // by source

// Unloads the idle kernels all at once, since that synchronises the device. One that is needed again comes from the
// disk cache.
void unload_idle(Modules& loaded) {
  std::vector<Modules::iterator> idle;
  for (auto entry = loaded.begin(); entry != loaded.end(); ++entry) {
    if (entry->second.use_count() == 1 && !entry->second->in_foreign_graph) idle.push_back(entry);
  }
  if (idle.size() <= kMaxIdle || !try_to_drain()) return;
  for (const Modules::iterator& entry : idle) {
    entry->second->unload();
    loaded.erase(entry);
  }
}

}  // namespace

std::vector<std::string> build_cubins(const std::vector<std::string>& sources, int architecture,
                                      const DiskCache& cache) {
  const std::vector<std::string> flags = compiler_flags(architecture);
  const std::string toolchain = fmt::format("nvrtc {} {}\n", compiler_version(), fmt::join(flags, " "));
  std::vector<std::string> cubins(sources.size());
  std::atomic<size_t> next = 0;
  const auto work = [&] {
    for (size_t i = next++; i < sources.size(); i = next++) {
      const std::string key = toolchain + sources[i];
      if (auto stored = cache.read(key)) {
        cubins[i] = std::move(*stored);
      } else {
        cubins[i] = compile(sources[i], flags);
        cache.write(key, cubins[i]);
      }
    }
  };
  std::vector<std::future<void>> workers(std::min<size_t>(sources.size(), std::thread::hardware_concurrency() + 1));
  for (auto& worker : workers) worker = std::async(std::launch::async, work);
  for (auto& worker : workers) worker.get();
  return cubins;
}

std::vector<std::shared_ptr<Module>> load_kernels(const std::vector<std::string>& sources, int device) {
  static std::mutex mutex;
  static std::map<int, Modules> by_device;
  const std::lock_guard lock(mutex);
  Modules& loaded = by_device[device];

  std::set<std::string> distinct;
  for (const std::string& source : sources) {
    if (!loaded.contains(source)) distinct.insert(source);
  }
  if (!distinct.empty()) {
    const std::vector<std::string> missing(distinct.begin(), distinct.end());
    const auto cubins = build_cubins(missing, architecture(device), DiskCache(kernel_cache_folder()));
    use_device(device);
    for (size_t i = 0; i < missing.size(); ++i) {
      loaded.emplace(missing[i], std::make_shared<Module>(cubins[i], kEntryPoint));
    }
  }

  std::vector<std::shared_ptr<Module>> modules;
  modules.reserve(sources.size());
  for (const std::string& source : sources) modules.push_back(loaded.at(source));
  if (!distinct.empty()) unload_idle(loaded);
  return modules;
}

std::filesystem::path kernel_cache_folder() {
  const std::pair<const char*, const char*> choices[] = {
      {"RESPOOL_CACHE_DIR", "kernels"}, {"XDG_CACHE_HOME", "respool/kernels"}, {"HOME", ".cache/respool/kernels"}};
  for (auto [variable, below] : choices) {
    const char* value = std::getenv(variable);
    if (value && *value) return std::filesystem::path(value) / below;
  }
  return {};
}

}  // namespace respool::cuda

#include "cuda/kernel_cache.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "cuda/nvrtc.h"

namespace respool::cuda {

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

std::vector<Function> load_kernels(const std::vector<std::string>& sources, int device) {
  static std::mutex mutex;
  static std::map<int, std::map<std::string, Function>> by_device;
  const std::lock_guard lock(mutex);
  auto& loaded = by_device[device];

  std::set<std::string> distinct;
  for (const std::string& source : sources) {
    if (!loaded.contains(source)) distinct.insert(source);
  }
  if (!distinct.empty()) {
    const std::vector<std::string> missing(distinct.begin(), distinct.end());
    const auto cubins = build_cubins(missing, architecture(device), DiskCache(kernel_cache_folder()));
    use_device(device);
    for (size_t i = 0; i < missing.size(); ++i) loaded.emplace(missing[i], load_function(cubins[i], kEntryPoint));
  }

  std::vector<Function> functions;
  functions.reserve(sources.size());
  for (const std::string& source : sources) functions.push_back(loaded.at(source));
  return functions;
}

}  // namespace respool::cuda

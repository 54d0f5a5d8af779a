#include "cuda/kernel_cache.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <map>
#include <mutex>
#include <semaphore>
#include <set>
#include <thread>
#include <unordered_map>
#include <utility>

#include "base/background.h"
#include "base/effort.h"
#include "cuda/nvrtc.h"

namespace respool::cuda {
namespace {

// Sizes are compiled in, so shapes that keep changing would otherwise fill the host and the device with kernels.
constexpr size_t kMaxIdle = 256;

struct Modules {
  std::unordered_map<std::string, std::shared_ptr<Module>> by_source;
  bool has_grown = false;  // since the last count of the idle ones
};

// Unloads the idle kernels all at once, since that synchronises the device. One that is needed again comes from the
// disk cache.
void unload_idle(Modules& loaded, int device) {
  if (!std::exchange(loaded.has_grown, false)) return;
  const auto is_idle = [](const auto& entry) {
    return entry.second.use_count() == 1 && !entry.second->in_foreign_graph;
  };
  if (std::cmp_less_equal(std::ranges::count_if(loaded.by_source, is_idle), kMaxIdle)) return;
  use_device(device);
  if (!try_to_drain()) return;
  std::erase_if(loaded.by_source, [&](const auto& entry) {
    const bool goes = is_idle(entry);
    if (goes) entry.second->unload();
    return goes;
  });
}

// Several batches are compiled at once, and together they leave the caller's thread a core of its own.
std::string compile_in_turn(const std::string& source, const std::vector<std::string>& flags) {
  if (thread_effort() != Effort::Background) return compile(source, flags);
  static auto* const cores = new std::counting_semaphore<>(std::max(1U, std::thread::hardware_concurrency() / 2));
  cores->acquire();
  const std::shared_ptr<void> turn(nullptr, [](void*) { cores->release(); });
  return compile(source, flags);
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
      background_checkpoint();
      const std::string key = toolchain + sources[i];
      if (auto stored = cache.read(key)) {
        cubins[i] = std::move(*stored);
      } else {
        cubins[i] = compile_in_turn(sources[i], flags);
        cache.write(key, cubins[i]);
      }
    }
  };
  const size_t cores = std::thread::hardware_concurrency();
  std::vector<std::future<void>> workers(std::clamp<size_t>(cores, 1, std::max<size_t>(sources.size(), 1)));
  for (auto& worker : workers) worker = start_beside(work);
  for (auto& worker : workers) worker.get();
  return cubins;
}

std::vector<std::shared_ptr<Module>> load_kernels(const std::vector<std::string>& sources, int device) {
  static std::mutex mutex;  // not held while compiling
  static auto* const by_device = new std::map<int, Modules>;
  std::vector<std::shared_ptr<Module>> modules(sources.size());
  std::set<std::string> distinct;
  std::unique_lock lock(mutex);
  Modules& loaded = (*by_device)[device];
  if (thread_effort() != Effort::Background) unload_idle(loaded, device);
  for (size_t i = 0; i < sources.size(); ++i) {
    const auto found = loaded.by_source.find(sources[i]);
    found == loaded.by_source.end() ? void(distinct.insert(sources[i])) : void(modules[i] = found->second);
  }
  if (distinct.empty()) return modules;
  if (thread_effort() == Effort::ReadyOnly) throw NotReady();
  lock.unlock();

  static const DiskCache* const cache = new DiskCache(kernel_cache_folder());
  const std::vector<std::string> missing(distinct.begin(), distinct.end());
  const std::vector<std::string> cubins = build_cubins(missing, architecture(device), *cache);
  use_device(device);
  std::vector<std::shared_ptr<Module>> made;
  made.reserve(cubins.size());
  for (const std::string& cubin : cubins) made.push_back(std::make_shared<Module>(cubin, kEntryPoint));

  lock.lock();
  for (size_t i = 0; i < missing.size(); ++i) {
    if (!loaded.by_source.emplace(missing[i], made[i]).second) made[i]->unload();  // another thread was quicker
  }
  loaded.has_grown = true;
  for (size_t i = 0; i < sources.size(); ++i) modules[i] = loaded.by_source.at(sources[i]);
  return modules;
}

std::filesystem::path kernel_cache_folder() { return cache_folder("kernels"); }

}  // namespace respool::cuda

#include "cuda/library.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <link.h>

#include <filesystem>

namespace respool::cuda {
namespace {

struct Search {
  std::string prefix;
  std::string found;
};

std::string loaded_path(const std::string& prefix) {
  Search search{prefix, ""};
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* data) {
        auto& wanted = *static_cast<Search*>(data);
        if (!std::filesystem::path(info->dlpi_name).filename().string().starts_with(wanted.prefix)) return 0;
        wanted.found = info->dlpi_name;
        return 1;
      },
      &search);
  return search.found;
}

}  // namespace

Library::Library(const std::string& prefix, const std::string& fallback) : path_(loaded_path(prefix)) {
  if (path_.empty()) path_ = fallback;
  handle_ = dlopen(path_.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle_) throw Error(fmt::format("cannot load {}", dlerror()));
}

void* Library::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (!address) throw Error(fmt::format("{} is too old: it has no {}", path_, name));
  return address;
}

}  // namespace respool::cuda

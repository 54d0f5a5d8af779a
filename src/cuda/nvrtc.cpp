#include "cuda/nvrtc.h"

#include <fmt/format.h>

#include <algorithm>
#include <memory>

namespace respool::cuda {
namespace {

struct Nvrtc {
  int (*version)(int*, int*);
  const char* (*error_string)(int);
  int (*create)(void**, const char*, const char*, int, const char* const*, const char* const*);
  int (*destroy)(void**);
  int (*compile)(void*, int, const char* const*);
  int (*log_size)(void*, size_t*);
  int (*log)(void*, char*);
  int (*cubin_size)(void*, size_t*);
  int (*cubin)(void*, char*);
  int (*ptx_size)(void*, size_t*);
  int (*ptx)(void*, char*);
  int (*architecture_count)(int*);
  int (*architectures)(int*);
};

const Nvrtc& nvrtc() {
  static const Nvrtc loaded = [] {
    // Torch's own copy has the math library that its kernels were built with.
    const Library library("libnvrtc.so", "libnvrtc.so");
    Nvrtc api{};
    library.bind(api.version, "nvrtcVersion");
    library.bind(api.error_string, "nvrtcGetErrorString");
    library.bind(api.create, "nvrtcCreateProgram");
    library.bind(api.destroy, "nvrtcDestroyProgram");
    library.bind(api.compile, "nvrtcCompileProgram");
    library.bind(api.log_size, "nvrtcGetProgramLogSize");
    library.bind(api.log, "nvrtcGetProgramLog");
    library.bind(api.cubin_size, "nvrtcGetCUBINSize");
    library.bind(api.cubin, "nvrtcGetCUBIN");
    library.bind(api.ptx_size, "nvrtcGetPTXSize");
    library.bind(api.ptx, "nvrtcGetPTX");
    library.bind(api.architecture_count, "nvrtcGetNumSupportedArchs");
    library.bind(api.architectures, "nvrtcGetSupportedArchs");
    return api;
  }();
  return loaded;
}

void check(int status) {
  if (status != 0) throw Error(fmt::format("NVRTC failed: {}", nvrtc().error_string(status)));
}

std::string fetch(void* program, int (*size_of)(void*, size_t*), int (*read)(void*, char*)) {
  size_t size = 0;
  check(size_of(program, &size));
  std::string bytes(size, '\0');
  if (size > 0) check(read(program, bytes.data()));
  return bytes;
}

std::vector<int> known_architectures() {
  int count = 0;
  check(nvrtc().architecture_count(&count));
  std::vector<int> known(count);
  check(nvrtc().architectures(known.data()));
  return known;
}

// The cubins of these, which are NVIDIA's embedded GPUs, run on no other.
bool is_tegra(int architecture) { return architecture == 72 || architecture == 87 || architecture == 101; }

}  // namespace

const std::string& compiler_version() {
  static const std::string version = [] {
    int major = 0;
    int minor = 0;
    check(nvrtc().version(&major, &minor));
    return fmt::format("{}.{}", major, minor);
  }();
  return version;
}

std::string target_for(int architecture, std::span<const int> known) {
  int nearest = 0;
  for (const int other : known) {
    if (other == architecture || (other < architecture && !is_tegra(other))) nearest = std::max(nearest, other);
  }
  if (nearest == 0) {
    throw Error(
        fmt::format("torch's NVRTC is too new for a GPU of compute capability {}.{}: install a build of torch "
                    "for an older CUDA",
                    architecture / 10, architecture % 10));
  }
  if (nearest / 10 != architecture / 10) return fmt::format("compute_{}", nearest);
  return fmt::format("sm_{}{}", nearest, architecture == 90 ? "a" : "");  // 90a has wgmma, and runs only on 9.0
}

std::vector<std::string> compiler_flags(int architecture) {
  // `--minimal` leaves out declarations that no kernel needs, and a quarter of the time with them.
  return {"--gpu-architecture=" + target_for(architecture, known_architectures()), "--std=c++17", "--minimal"};
}

std::string compile(const std::string& source, const std::vector<std::string>& flags) {
  void* program = nullptr;
  check(nvrtc().create(&program, source.c_str(), "respool.cu", 0, nullptr, nullptr));
  const std::shared_ptr<void> owner(program, [](void* handle) { nvrtc().destroy(&handle); });
  std::vector<const char*> options;
  options.reserve(flags.size());
  for (const std::string& flag : flags) options.push_back(flag.c_str());
  if (nvrtc().compile(program, static_cast<int>(options.size()), options.data()) != 0) {
    throw Error(fmt::format("NVRTC rejected a kernel: {}", fetch(program, nvrtc().log_size, nvrtc().log).c_str()));
  }
  const std::string cubin = fetch(program, nvrtc().cubin_size, nvrtc().cubin);
  return cubin.empty() ? fetch(program, nvrtc().ptx_size, nvrtc().ptx) : cubin;
}

}  // namespace respool::cuda

#include "cuda/nvrtc.h"

#include <fmt/format.h>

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
  check(read(program, bytes.data()));
  return bytes;
}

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

std::vector<std::string> compiler_flags(int architecture) {
  // `--minimal` leaves out declarations that no kernel needs, and a quarter of the time with them.
  // Only 90a has wgmma.
  return {fmt::format("--gpu-architecture=sm_{}{}", architecture, architecture == 90 ? "a" : ""), "--std=c++17",
          "--minimal"};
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
  return fetch(program, nvrtc().cubin_size, nvrtc().cubin);
}

}  // namespace respool::cuda

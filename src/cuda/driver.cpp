#include "cuda/driver.h"

#include <fmt/format.h>

#include <array>
#include <map>
#include <mutex>

namespace respool::cuda {
namespace {

// Values from the driver's ABI.
constexpr int kCapabilityMajor = 75;
constexpr int kCapabilityMinor = 76;
constexpr int kProcessorCount = 16;
constexpr int kSharedBytesOfBlock = 97;
constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kEventWithoutTiming = 2;
constexpr int kCaptureRelaxed = 2;  // lets torch's allocator call cudaMalloc, and leaves other threads alone
constexpr int kProgrammaticSerialization = 6;
constexpr int kMaxDynamicSharedBytes = 8;

struct LaunchAttribute {
  int id;
  alignas(8) std::array<int, 16> value;
};

struct LaunchConfig {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  Stream stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct Api {
  int (*init)(unsigned);
  int (*error_string)(int, const char**);
  int (*attribute)(int*, int, int);
  int (*device_name)(char*, int, int);
  int (*memory_info)(size_t*, size_t*);
  int (*exchange_capture_mode)(int*);
  int (*retain_context)(void**, int);
  int (*set_context)(void*);
  int (*get_context)(void**);
  int (*synchronize_context)();
  int (*load_module)(void**, const void*);
  int (*unload_module)(void*);
  int (*get_function)(Function*, void*, const char*);
  int (*set_attribute)(Function, int, int);
  int (*version)(int*);
  int (*launch)(const LaunchConfig*, Function, void**, void**);
  int (*copy)(void*, const void*, size_t, Stream);
  int (*allocate)(char**, size_t, Stream);
  int (*free)(char*, Stream);
  int (*create_stream)(Stream*, unsigned, int);
  int (*synchronize)(Stream);
  int (*is_capturing)(Stream, int*);
  int (*create_event)(CUevent_st**, unsigned);
  int (*destroy_event)(CUevent_st*);
  int (*record_event)(CUevent_st*, Stream);
  int (*wait_event)(Stream, CUevent_st*, unsigned);
  int (*await_event)(CUevent_st*);
  int (*time_between)(float*, CUevent_st*, CUevent_st*);
  int (*encode_map)(TensorMap*, int, unsigned, void*, const int64_t*, const int64_t*, const int*, const int*, int, int,
                    int, int);
  int (*begin_capture)(Stream, int);
  int (*end_capture)(Stream, void**);
  int (*instantiate)(CUgraphExec_st**, void*, unsigned long long);
  int (*destroy_graph)(void*);
  int (*destroy_exec)(CUgraphExec_st*);
  int (*launch_graph)(CUgraphExec_st*, Stream);
};

Api load_api() {
  const Library library("libcuda.so", "libcuda.so.1");
  Api api{};
  library.bind(api.init, "cuInit");
  library.bind(api.error_string, "cuGetErrorString");
  library.bind(api.attribute, "cuDeviceGetAttribute");
  library.bind(api.device_name, "cuDeviceGetName");
  library.bind(api.memory_info, "cuMemGetInfo_v2");
  library.bind(api.exchange_capture_mode, "cuThreadExchangeStreamCaptureMode");
  library.bind(api.retain_context, "cuDevicePrimaryCtxRetain");
  library.bind(api.set_context, "cuCtxSetCurrent");
  library.bind(api.get_context, "cuCtxGetCurrent");
  library.bind(api.synchronize_context, "cuCtxSynchronize");
  library.bind(api.load_module, "cuModuleLoadData");
  library.bind(api.unload_module, "cuModuleUnload");
  library.bind(api.get_function, "cuModuleGetFunction");
  library.bind(api.set_attribute, "cuFuncSetAttribute");
  library.bind(api.version, "cuDriverGetVersion");
  library.bind(api.launch, "cuLaunchKernelEx");
  library.bind(api.copy, "cuMemcpyDtoDAsync_v2");
  library.bind(api.allocate, "cuMemAllocAsync");
  library.bind(api.free, "cuMemFreeAsync");
  library.bind(api.create_stream, "cuStreamCreateWithPriority");
  library.bind(api.synchronize, "cuStreamSynchronize");
  library.bind(api.is_capturing, "cuStreamIsCapturing");
  library.bind(api.create_event, "cuEventCreate");
  library.bind(api.destroy_event, "cuEventDestroy_v2");
  library.bind(api.record_event, "cuEventRecord");
  library.bind(api.wait_event, "cuStreamWaitEvent");
  library.bind(api.await_event, "cuEventSynchronize");
  library.bind(api.time_between, "cuEventElapsedTime");
  library.bind(api.encode_map, "cuTensorMapEncodeTiled");
  library.bind(api.begin_capture, "cuStreamBeginCapture_v2");
  library.bind(api.end_capture, "cuStreamEndCapture");
  library.bind(api.instantiate, "cuGraphInstantiateWithFlags");
  library.bind(api.destroy_graph, "cuGraphDestroy");
  library.bind(api.destroy_exec, "cuGraphExecDestroy");
  library.bind(api.launch_graph, "cuGraphLaunch");
  if (const int status = api.init(0)) throw Error(fmt::format("the CUDA driver does not start (error {})", status));
  return api;
}

const Api& api() {
  static const Api loaded = load_api();
  return loaded;
}

std::shared_mutex captures;  // each open `Capture` shares it
thread_local bool in_own_capture = false;

}  // namespace

void check(int status, const char* doing) {
  if (status == 0) return;
  const char* text = nullptr;
  api().error_string(status, &text);
  throw Error(fmt::format("CUDA error while {}: {}", doing, text ? text : "unknown"));
}

void require_driver() { api(); }

void use_device(int device) {
  static std::mutex mutex;
  static std::map<int, void*> contexts;
  const std::lock_guard lock(mutex);
  void*& context = contexts[device];
  if (!context) check(api().retain_context(&context, device), "opening the device");
  check(api().set_context(context), "selecting the device");
}

DeviceScope::DeviceScope(int device) {
  check(api().get_context(&outer_), "reading the current device");
  use_device(device);
}

DeviceScope::~DeviceScope() { api().set_context(outer_); }

int architecture(int device) {
  int major = 0;
  int minor = 0;
  check(api().attribute(&major, kCapabilityMajor, device), "reading the compute capability");
  check(api().attribute(&minor, kCapabilityMinor, device), "reading the compute capability");
  return major * 10 + minor;
}

Limits limits(int device) {
  Limits found{architecture(device), 0, 0};
  check(api().attribute(&found.processors, kProcessorCount, device), "counting the multiprocessors");
  check(api().attribute(&found.shared_bytes, kSharedBytesOfBlock, device), "reading the size of shared memory");
  return found;
}

TensorMap map_matrix(void* address, const MatrixShape& shape) {
  constexpr int kUnsigned16 = 1;
  constexpr int kSwizzle128 = 3;
  constexpr int kPromoteTo256 = 3;
  constexpr int kSlabColumns = 64;
  const bool is_ragged = shape.columns % kSlabColumns != 0;
  const std::array<int64_t, 3> sizes{is_ragged ? shape.columns : kSlabColumns, shape.rows,
                                     is_ragged ? 1 : shape.columns / kSlabColumns};
  const std::array<int64_t, 2> strides{shape.row_bytes, 2L * kSlabColumns};
  const std::array box{kSlabColumns, shape.box_rows, shape.box_slabs};
  const std::array steps{1, 1, 1};
  TensorMap map{};
  check(api().encode_map(&map, kUnsigned16, 3, address, sizes.data(), strides.data(), box.data(), steps.data(), 0,
                         kSwizzle128, kPromoteTo256, 0),
        "describing a matrix");
  return map;
}

Module::Module(const std::string& cubin, const char* name) {
  check(api().load_module(&handle, cubin.data()), "loading a kernel");
  check(api().get_function(&function, handle, name), "loading a kernel");
}

void Module::unload() const { api().unload_module(handle); }

std::string device_name(int device) {
  std::array<char, 256> name{};
  check(api().device_name(name.data(), name.size() - 1, device), "asking for the device's name");
  return name.data();
}

int64_t free_bytes(int device) {
  const DeviceScope scope(device);
  size_t free = 0;
  size_t total = 0;
  check(api().memory_info(&free, &total), "asking for the free memory");
  return static_cast<int64_t>(free);
}

void ignore_others_captures() {
  int mode = kCaptureRelaxed;
  check(api().exchange_capture_mode(&mode), "setting the thread's capture mode");
}

bool try_to_drain() {
  const std::unique_lock lock(captures, std::try_to_lock);
  return lock && api().synchronize_context() == 0;
}

std::unique_lock<std::shared_mutex> hold_off_captures() {
  return in_own_capture ? std::unique_lock<std::shared_mutex>() : std::unique_lock(captures);
}

bool can_launch_early(int device) {
  int version = 0;
  check(api().version(&version), "reading the driver's version");
  return version >= 12030 && architecture(device) >= 90;
}

void allow_shared_bytes(Function function, unsigned bytes) {
  check(api().set_attribute(function, kMaxDynamicSharedBytes, static_cast<int>(bytes)), "reserving shared memory");
}

void launch(Module& module, unsigned blocks, unsigned threads, unsigned shared_bytes, Stream stream, void** parameters,
            bool early) {
  if (!in_own_capture && is_capturing(stream)) module.in_foreign_graph = true;
  LaunchAttribute attribute{kProgrammaticSerialization, {1}};
  const LaunchConfig config{{blocks, 1, 1}, {threads, 1, 1}, shared_bytes, stream, &attribute, early ? 1U : 0U};
  check(api().launch(&config, module.function, parameters, nullptr), "launching a kernel");
}

void copy(void* to, const void* from, size_t bytes, Stream stream) {
  if (bytes > 0) check(api().copy(to, from, bytes, stream), "copying");
}

void synchronize(Stream stream) { check(api().synchronize(stream), "waiting for a stream"); }

std::shared_ptr<char> allocate_on(Stream stream, size_t bytes) {
  char* address = nullptr;
  if (api().allocate(&address, bytes, stream) != 0) return nullptr;
  return {address, [stream](char* freed) { api().free(freed, stream); }};
}

Stream create_stream(bool is_urgent) {
  Stream stream = nullptr;
  check(api().create_stream(&stream, kStreamNonBlocking, is_urgent ? -1 : 0), "creating a stream");
  return stream;
}

bool is_capturing(Stream stream) {
  int status = 0;
  return api().is_capturing(stream, &status) == 0 && status != 0;
}

Event::Event(bool is_timed) {
  CUevent_st* event = nullptr;
  check(api().create_event(&event, is_timed ? 0 : kEventWithoutTiming), "creating an event");
  event_.reset(event, api().destroy_event);
}

double Event::microseconds_since(const Event& start) const {
  float milliseconds = 0;
  check(api().time_between(&milliseconds, start.event_.get(), event_.get()), "reading an event's time");
  return milliseconds * 1e3;
}

void Event::record(Stream stream) { check(api().record_event(event_.get(), stream), "recording an event"); }

void Event::block(Stream waiter) const { check(api().wait_event(waiter, event_.get(), 0), "waiting for an event"); }

void Event::synchronize() const { check(api().await_event(event_.get()), "waiting for an event"); }

void Graph::launch(Stream stream) const { check(api().launch_graph(exec_.get(), stream), "launching a graph"); }

Capture::Capture(Stream stream) : no_draining_(captures), stream_(stream) {
  check(api().begin_capture(stream, kCaptureRelaxed), "starting a capture");
  in_own_capture = true;
}

Capture::~Capture() {
  in_own_capture = false;
  void* graph = nullptr;
  if (open_ && api().end_capture(stream_, &graph) == 0) api().destroy_graph(graph);
}

Graph Capture::finish() {
  open_ = false;
  void* nodes = nullptr;
  check(api().end_capture(stream_, &nodes), "ending a capture");
  const std::shared_ptr<void> owner(nodes, api().destroy_graph);
  CUgraphExec_st* exec = nullptr;
  check(api().instantiate(&exec, nodes, 0), "instantiating a graph");
  Graph graph;
  graph.exec_.reset(exec, api().destroy_exec);
  return graph;
}

}  // namespace respool::cuda

#include "cuda/blas.h"

#include <fmt/format.h>

#include <map>

#include "base/forks.h"

namespace respool::cuda {
namespace {

enum BlasType : uint8_t { kBlasF32 = 0, kBlasF16 = 2, kBlasBf16 = 14, kComputeInF32 = 68 };
enum BlasAttribute : uint8_t { kTransposeA = 3, kEpilogue = 7, kBiasPointer = 8 };
enum BlasPreference : uint8_t { kMaxWorkspace = 1, kReductionSchemes = 3, kAlignmentOfA = 5, kAlignmentOfD = 8 };

struct Blas {
  size_t (*version)();
  int (*create)(void**);
  int (*create_matmul)(void**, int, int);
  int (*create_layout)(void**, int, uint64_t, uint64_t, int64_t);
  int (*create_preference)(void**);
  int (*destroy_matmul)(void*);
  int (*destroy_layout)(void*);
  int (*destroy_preference)(void*);
  int (*set_matmul)(void*, int, const void*, size_t);
  int (*set_preference)(void*, int, const void*, size_t);
  int (*heuristic)(void*, void*, void*, void*, void*, void*, void*, int, void*, int*);
  int (*matmul)(void*, void*, const float*, const void*, void*, const void*, void*, const float*, const void*, void*,
                void*, void*, const void*, void*, size_t, Stream);
};

const Blas& blas() {
  static const Blas loaded = [] {
    const Library library("libtorch_cuda.so", "libtorch_cuda.so");
    Blas api{};
    library.bind(api.version, "cublasLtGetVersion");
    library.bind(api.create, "cublasLtCreate");
    library.bind(api.create_matmul, "cublasLtMatmulDescCreate");
    library.bind(api.create_layout, "cublasLtMatrixLayoutCreate");
    library.bind(api.create_preference, "cublasLtMatmulPreferenceCreate");
    library.bind(api.destroy_matmul, "cublasLtMatmulDescDestroy");
    library.bind(api.destroy_layout, "cublasLtMatrixLayoutDestroy");
    library.bind(api.destroy_preference, "cublasLtMatmulPreferenceDestroy");
    library.bind(api.set_matmul, "cublasLtMatmulDescSetAttribute");
    library.bind(api.set_preference, "cublasLtMatmulPreferenceSetAttribute");
    library.bind(api.heuristic, "cublasLtMatmulAlgoGetHeuristic");
    library.bind(api.matmul, "cublasLtMatmul");
    return api;
  }();
  return loaded;
}

void check_blas(int status) {
  if (status != 0) throw Error(fmt::format("cuBLASLt failed with status {}", status));
}

// It lives as long as the process.
void* blas_handle(int device) {
  static auto* const mutex = new ForkSafeMutex;
  static auto* const handles = new std::map<int, void*>;
  const std::lock_guard lock(*mutex);
  void*& handle = (*handles)[device];
  if (!handle) check_blas(blas().create(&handle));
  return handle;
}

using BlasObject = std::unique_ptr<void, int (*)(void*)>;

template <typename... Parameters, typename... Arguments>
BlasObject make_blas_object(int (*destroy)(void*), int (*create)(void**, Parameters...), Arguments... arguments) {
  void* object = nullptr;
  check_blas(create(&object, arguments...));
  return {object, destroy};
}

// cuBLASLt's matrices run down their columns, so it computes the transposed result from the weight and the input.
struct BlasProblem {
  BlasProblem(const BlasShape& shape, const void* bias)
      : matmul(make_blas_object(blas().destroy_matmul, blas().create_matmul, kComputeInF32, kBlasF32)),
        weight(layout(shape, shape.depth, shape.columns, shape.weight_stride)),
        input(layout(shape, shape.depth, shape.rows, shape.input_stride)),
        result(layout(shape, shape.columns, shape.rows, shape.columns)) {
    constexpr int kTransposed = 1;
    constexpr int kAddsBias = 4;
    check_blas(blas().set_matmul(matmul.get(), kTransposeA, &kTransposed, sizeof(int)));
    if (!shape.has_bias) return;
    check_blas(blas().set_matmul(matmul.get(), kEpilogue, &kAddsBias, sizeof(int)));
    check_blas(blas().set_matmul(matmul.get(), kBiasPointer, &bias, sizeof(void*)));
  }

  static BlasObject layout(const BlasShape& shape, int64_t rows, int64_t columns, int64_t stride) {
    return make_blas_object(blas().destroy_layout, blas().create_layout, shape.is_bf16 ? kBlasBf16 : kBlasF16, rows,
                            columns, stride);
  }

  BlasObject matmul;
  BlasObject weight;
  BlasObject input;
  BlasObject result;
};

}  // namespace

size_t blas_version() { return blas().version(); }

std::vector<BlasAlgorithm> BlasAlgorithm::find(int device, const BlasShape& shape, int count) {
  constexpr uint64_t kWorkspace = 8 << 20;
  constexpr uint32_t kInComputeType = 2;
  constexpr uint32_t kAligned = 16;
  const BlasObject preference = make_blas_object(blas().destroy_preference, blas().create_preference);
  check_blas(blas().set_preference(preference.get(), kMaxWorkspace, &kWorkspace, sizeof(kWorkspace)));
  check_blas(blas().set_preference(preference.get(), kReductionSchemes, &kInComputeType, sizeof(kInComputeType)));
  for (int operand = kAlignmentOfA; operand <= kAlignmentOfD; ++operand)
    check_blas(blas().set_preference(preference.get(), operand, &kAligned, sizeof(kAligned)));

  const BlasProblem problem(shape, reinterpret_cast<const void*>(uintptr_t{kAligned}));  // only its alignment counts
  std::vector<Found> found(count);
  void* handle = blas_handle(device);
  check_blas(blas().heuristic(handle, problem.matmul.get(), problem.weight.get(), problem.input.get(),
                              problem.result.get(), problem.result.get(), preference.get(), count, found.data(),
                              &count));
  std::vector<BlasAlgorithm> algorithms(count);
  for (int i = 0; i < count; ++i) {
    algorithms[i].handle_ = handle;
    algorithms[i].shape_ = shape;
    algorithms[i].found_ = found[i];
  }
  return algorithms;
}

void BlasAlgorithm::launch(const void* input, const void* weight, const void* bias, void* result, void* workspace,
                           Stream stream) const {
  constexpr float kOne = 1;
  constexpr float kZero = 0;
  const BlasProblem problem(shape_, bias);
  check_blas(blas().matmul(handle_, problem.matmul.get(), &kOne, weight, problem.weight.get(), input,
                           problem.input.get(), &kZero, result, problem.result.get(), result, problem.result.get(),
                           found_.algorithm.data(), workspace, found_.workspace_bytes, stream));
}

}  // namespace respool::cuda

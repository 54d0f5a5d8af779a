#pragma once

#include "engine/aten/aten_call.h"
#include "kernels/builder.h"

namespace respool {

// Thrown by a lowering rule for a form of its op that it does not cover.
struct NotLowerable {};

// The arguments of an op, by their position in its schema, as values of the kernel that is being built.
class Operands {
 public:
  // `buffers` gets the temporaries that the op's kernels need.
  Operands(const Op& op, Device device, int variant, std::vector<Buffer>& buffers);

  const c10::IValue& plain(size_t position) const { return aten_call(op_).arguments[position]; }
  bool is_tensor(size_t position) const { return aten_call(op_).hole_at(position) != nullptr; }
  bool is_none(size_t position) const;
  const View& view(size_t position) const;
  c10::Scalar scalar(size_t position) const;
  const View& result() const { return result_; }
  const Op& op() const { return op_; }
  Device device() const { return device_; }

  // The type that torch promotes these arguments to.
  DType promoted(std::initializer_list<size_t> positions) const;

  // The argument converted to `type`.
  int rounded(size_t position, DType type);
  // The argument as eager computes with it: a tensor is converted to `type` and widened, a number goes straight
  // to the wide type.
  int widened(size_t position, DType type);

  // Which of `count` spellings to use, where versions of torch differ. They are tried in order.
  int choose(int count);
  int choices() const { return choices_; }

  // Ends `kernel`, which starts out over the result's sizes, and begins another.
  void next_kernel(Dims sizes);
  View temporary(const Dims& sizes);  // of float32
  std::vector<Kernel> finish();

  static void require(bool condition) {
    if (!condition) throw NotLowerable{};
  }

  KernelBuilder kernel;
  const bool on_cuda;

 private:
  int number(size_t position, DType type);

  const Op& op_;
  const View& result_;
  Device device_;
  std::vector<Buffer>& buffers_;
  std::vector<Kernel> kernels_;
  int variant_;
  int choices_ = 1;
};

}  // namespace respool

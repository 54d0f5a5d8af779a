#pragma once

#include <functional>
#include <random>
#include <string>

#include "kernels/builder.h"
#include "plan/passes.h"

// Tapes of float32 ops that are written by hand or at random, and a plain way to run them.
namespace respool::testing {

struct NamedCall final : Call {
  bool same_as(const Call&) const override { return true; }
  size_t hash() const override { return 0; }
};

inline constexpr Gpu kAda{89, 99 << 10};
inline constexpr Gpu kHopper{90, 227 << 10};
inline constexpr Gpu kGeForceBlackwell{120, 99 << 10};

inline Reduction on(const Gpu& gpu, Reduction reduction) {
  reduction.gpu = gpu;
  return reduction;
}

View transposed(View view, size_t a, size_t b);
View sliced(View view, size_t dim, int64_t begin, int64_t end, int64_t step = 1);
View reshaped(View view, const Dims& sizes);

class TapeMaker {
 public:
  explicit TapeMaker(Device::Kind device = Device::Kind::Cpu) : device_{device, 0, 0} {}

  View input(const Dims& sizes) { return buffer(sizes, Buffer::Kind::Input); }
  View empty(const Dims& sizes) { return buffer(sizes, Buffer::Kind::Temporary); }
  void output(const View& view) { tape.buffers[view.buffer].escapes = !tape.buffers[view.buffer].is_external(); }

  // `b` is broadcast to `a`.
  View binary(Opcode code, const View& a, const View& b);
  void update(Opcode code, const View& target, const View& b);
  View negate(const View& a);
  void copy(const View& target, const View& source);
  View concatenate(const std::vector<View>& parts, size_t dim);
  View constant(const Dims& sizes, double value);

  // One op of three kernels: it subtracts from each row a value made of the row's statistics.
  View normalize(const View& a, const Reduction& reduction);

  // An op that is left to ATen. It adds 1 to its argument.
  View opaque(const View& a, Traits traits = {}, const std::string& name = "opaque");

  std::vector<Step> fused() const { return fuse(tape, lowerings); }

  Tape tape;
  Lowerings lowerings;

 private:
  View buffer(const Dims& sizes, Buffer::Kind kind);
  void add(const std::string& name, std::vector<View> args, const View& result, bool in_place,
           std::vector<Kernel> kernels);

  Device device_;
};

// Chains of views, pointwise ops, in-place ops, concatenations, norms and opaque ops.
TapeMaker random_tape(unsigned seed, Device::Kind device, int64_t rows, bool with_norms = true);

// Buffers of floats that start with the same values every time.
class Memory {
 public:
  explicit Memory(const Tape& tape);

  void run(const Tape& tape, const Step& step);
  // One kernel or call for each op.
  void run_unfused(const TapeMaker& maker);

  std::vector<std::vector<float>> buffers;
  std::vector<char*> addresses;
};

// `tape` is the maker's, perhaps with other homes for its buffers.
Memory run_steps(const TapeMaker& maker, const Tape& tape, const std::vector<Step>& steps);

// The buffers that outlive the call and differ.
std::vector<BufferId> differences(const Tape& tape, const Memory& a, const Memory& b);

// Fuses, expects the results of the unfused ops, and returns the steps.
std::vector<Step> checked(const TapeMaker& maker);

size_t count_kernels(const std::vector<Step>& steps);

}  // namespace respool::testing

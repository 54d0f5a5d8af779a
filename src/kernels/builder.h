#pragma once

#include "kernels/kernel.h"

namespace respool {

// Writes a kernel as an expression. Values are indices of nodes.
class KernelBuilder {
 public:
  explicit KernelBuilder(Dims sizes) { kernel_.sizes = std::move(sizes); }

  // The view is broadcast to the kernel's sizes.
  int load(const View& view);
  int constant(double value, DType dtype);
  int integer(int64_t value, DType dtype);
  int cast(int value, DType dtype);
  int apply(Opcode code, int a, int b = -1, int c = -1);
  // Casts to the view's type.
  void store(const View& view, int value);

  // Makes the kernel a reduction of `value`. Each view takes one of its statistics, and has size 1 along the row.
  void reduce(const Reduction& reduction, int value, const std::vector<View>& statistics);

  DType type_of(int value) const { return kernel_.nodes[value].dtype; }
  Kernel finish();

 private:
  Access access(const View& view) const;
  int cast_source(int value) const {
    return kernel_.nodes[value].code == Opcode::Cast ? kernel_.nodes[value].in[0] : -1;
  }
  int literal(uint64_t bits, DType dtype);

  Kernel kernel_;
};

}  // namespace respool

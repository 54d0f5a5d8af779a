#pragma once

#include "kernels/builder.h"

namespace respool {

// A value of the kernel under construction. Each operator is one rounded operation in the value's type.
struct Value {
  KernelBuilder* kernel;
  int node;

  Value number(double value) const { return {kernel, kernel->constant(value, kernel->type_of(node))}; }
  Value apply(Opcode code) const { return {kernel, kernel->apply(code, node)}; }
  Value apply(Opcode code, Value b) const { return {kernel, kernel->apply(code, node, b.node)}; }
  Value apply(Opcode code, Value b, Value c) const { return {kernel, kernel->apply(code, node, b.node, c.node)}; }
  Value through(DType type) const { return {kernel, kernel->cast(kernel->cast(node, type), kernel->type_of(node))}; }
  Value operator+(Value b) const { return apply(Opcode::Add, b); }
  Value operator-(Value b) const { return apply(Opcode::Sub, b); }
  Value operator*(Value b) const { return apply(Opcode::Mul, b); }
  Value operator/(Value b) const { return apply(Opcode::Div, b); }
  Value operator+(double b) const { return *this + number(b); }
  Value operator*(double b) const { return *this * number(b); }
  Value operator/(double b) const { return *this / number(b); }
};

}  // namespace respool

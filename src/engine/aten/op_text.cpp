#include "engine/aten/op_text.h"

#include <ATen/core/Formatting.h>

#include <sstream>

#include "engine/aten/aten_call.h"

namespace respool {
namespace {

void print_hole(std::ostream& text, const AtenCall::Hole& hole, const std::vector<std::string>& tensors) {
  const bool is_list = hole.shape != AtenCall::Hole::Shape::Tensor;
  text << (is_list ? "[" : "");
  for (size_t i = 0; i < hole.args.size(); ++i)
    text << (i ? ", " : "") << (hole.args[i] < 0 ? "None" : tensors[hole.args[i]]);
  text << (is_list ? "]" : "");
}

void print_plain(std::ostream& text, const c10::IValue& value, const c10::Argument& argument) {
  const c10::TypePtr& type = argument.real_type();
  const c10::TypeKind kind = (type->kind() == c10::TypeKind::OptionalType ? type->containedType(0) : type)->kind();
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    const bool is_number = tensor.defined() && tensor.is_cpu() && tensor.dim() == 0;
    is_number ? text << tensor.item() : text << (tensor.defined() ? "tensor" : "None");
  } else if (kind == c10::TypeKind::ScalarTypeType && value.isInt()) {
    text << value.toScalarType();
  } else {
    text << value;
  }
}

}  // namespace

std::string arguments_text(const Op& op, const std::vector<std::string>& tensors) {
  const AtenCall& call = aten_call(op);
  const std::vector<c10::Argument>& schema = call.handle.schema().arguments();
  std::ostringstream text;
  for (size_t position = 0; position < schema.size(); ++position) {
    const AtenCall::Hole* hole = call.hole_at(position);
    const std::optional<c10::IValue>& usual = schema[position].default_value();
    if (!hole && usual && same_value(*usual, call.arguments[position])) continue;
    text << (text.tellp() > 0 ? ", " : "");
    if (usual || schema[position].kwarg_only()) text << schema[position].name() << '=';
    hole ? print_hole(text, *hole, tensors) : print_plain(text, call.arguments[position], schema[position]);
  }
  if (call.algorithm) text << "; by " << call.algorithm->name;
  return text.str();
}

}  // namespace respool

#include "engine/record/mock_kernels.h"

#include <algorithm>
#include <map>

#include "engine/aten/op_rules.h"
#include "engine/aten/tensors.h"

namespace respool {
namespace {

bool is_same_op(const Op& recorded, const TapeWriter::Pending& pending) {
  const AtenCall& call = aten_call(recorded);
  return call.handle == pending.call->handle && recorded.args == pending.op.args &&
         std::ranges::equal(call.arguments, pending.call->arguments, same_value);
}

// The argument that an op in place, or with `out=`, gives back.
const c10::IValue* returned_argument(const c10::FunctionSchema& schema, const c10::Argument& result,
                                     c10::ArrayRef<c10::IValue> arguments) {
  for (size_t i = 0; result.alias_info() && i < arguments.size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    if (alias && alias->isWrite() && alias->beforeSets() == result.alias_info()->beforeSets()) return &arguments[i];
  }
  return nullptr;
}

}  // namespace

bool mock_op(const Op& recorded, const Tape& tape, const TapeWriter::Pending& pending, torch::jit::Stack& stack) {
  if (!is_same_op(recorded, pending)) return false;
  const c10::FunctionSchema& schema = pending.call->handle.schema();
  const auto arguments = torch::jit::last(stack, schema.arguments().size());
  std::map<BufferId, c10::Storage> storages;
  size_t next_tensor = 0;
  size_t next_value = 0;
  const auto tensor = [&] {
    const View& view = recorded.results.at(next_tensor++);
    if (view.buffer < 0) return at::Tensor();
    c10::Storage& storage = storages[view.buffer];
    if (!storage) storage = allocate(tape.buffers[view.buffer].device, tape.buffers[view.buffer].bytes);
    return make_tensor(storage, 0, view);
  };

  torch::jit::Stack results;
  for (const c10::Argument& result : schema.returns()) {
    if (result.type()->isSubtypeOf(*c10::ListType::ofTensors())) {
      if (schema.returns().size() > 1) return false;  // the tape does not say where the list ends
      c10::List<at::Tensor> list;
      while (next_tensor < recorded.results.size()) list.push_back(tensor());
      results.emplace_back(std::move(list));
    } else if (result.type()->kind() == c10::TypeKind::TensorType) {
      const c10::IValue* given = returned_argument(schema, result, arguments);
      results.emplace_back(tensor());
      if (given) results.back() = *given;
    } else {
      results.push_back(aten_call(recorded).values.at(next_value++));
    }
  }
  torch::jit::drop(stack, arguments.size());
  std::ranges::move(results, std::back_inserter(stack));
  return true;
}

bool is_safe_to_run_in_mock(const TapeWriter::Pending& pending) {
  if (!pending.op.written.empty()) return false;
  const std::vector<c10::Argument>& returns = pending.call->handle.schema().returns();
  if (!returns.empty() && returns[0].alias_info()) return true;
  const Traits traits = traits_of(pending.op);
  return !traits.may_raise && !traits.host_read;
}

}  // namespace respool

#include "engine/profile/notes.h"

#include <algorithm>
#include <map>

#include "base/add_once.h"
#include "engine/aten/op_rules.h"
#include "engine/aten/tensors.h"
#include "engine/profile/scope_paths.h"
#include "kernels/attention.h"

namespace respool {
namespace {

int64_t distinct_elements(c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  int64_t count = 1;
  for (size_t d = 0; d < std::min(sizes.size(), strides.size()); ++d) {
    count *= strides[d] == 0 ? std::min<int64_t>(sizes[d], 1) : sizes[d];
  }
  return count;
}

Note::Operand operand_of(const View& view) {
  return {torch_type(view),
          {view.sizes.begin(), view.sizes.end()},
          distinct_elements(view.sizes, view.strides) * view.item_size};
}

// What a kernel reads twice, or keeps between its stages, counts as staying on the chip.
int64_t bytes_moved(const Kernel& kernel, const Tape& tape) {
  std::map<std::pair<BufferId, bool>, int64_t> moved;
  std::vector<Access> seen;
  const auto add = [&](const Kernel& part) {
    for (const Touch& touch : part.touches()) {
      const Access& access = touch.access;
      if (std::ranges::count(kernel.locals, access.buffer) > 0) continue;
      if (!touch.writes && std::ranges::count(seen, access) > 0) continue;
      seen.push_back(access);
      moved[{access.buffer, touch.writes}] += distinct_elements(part.sizes, access.strides) * size_of(access.dtype);
    }
  };
  for (size_t load = 0; kernel.attention && load < kernel.nodes.size(); ++load)
    add({sizes_of_operand(kernel, load), {kernel.nodes[load]}});
  add(kernel);
  std::ranges::for_each(kernel.stages, add);
  for (Kernel weight : kernel.weights) {
    weight.stores.clear();
    add(weight);
  }
  if (const Matmul& matmul = kernel.matmul) moved[{matmul.input.buffer, false}] += 2 * matmul.rows * matmul.depth;
  int64_t bytes = 0;
  for (const auto& [use, count] : moved) bytes += std::min(count, tape.buffers[use.first].bytes);
  return bytes;
}

void describe_kernel(Note& note, const Kernel& kernel, const Tape& tape) {
  std::vector<BufferId> reads = kernel.reads();
  for (const BufferId local : kernel.locals) std::erase(reads, local);
  std::vector<View> inputs;
  for (const int index : kernel.ops) {
    for (const View& view : tape.ops[index].args) {
      if (std::ranges::count(reads, view.buffer) > 0) add_once(inputs, view);
    }
  }
  note.name = fused_name(kernel, tape);
  for (const View& view : inputs) note.inputs.push_back(operand_of(view));
  note.bytes = bytes_moved(kernel, tape);
  for (const Kernel& weight : kernel.weights)
    note.flops += 2 * static_cast<double>(kernel.matmul.rows * weight.numel());
  note.flops += 4 * static_cast<double>(kernel.numel() * kernel.attention.keys);
}

}  // namespace

std::string fused_name(const Kernel& kernel, const Tape& tape) {
  std::vector<std::string_view> names;
  for (const int index : kernel.ops) {
    std::string_view name = base_name(aten_call(tape.ops[index]).handle);
    name.remove_prefix(std::min(name.find_first_not_of('_'), name.size()));
    add_once(names, name.substr(0, name.find_last_not_of('_') + 1));
  }
  std::string joined = "fused";
  for (const std::string_view name : names) joined.append("_").append(name);
  return joined;
}

Note::Operand operand_of(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (impl.has_symbolic_sizes_strides() || impl.is_nested()) return {tensor.scalar_type(), {}, 0};
  const c10::IntArrayRef sizes = impl.sizes_default();
  const int64_t count = impl.has_storage() ? distinct_elements(sizes, impl.strides_default()) : 0;
  return {tensor.scalar_type(), {sizes.begin(), sizes.end()}, count * static_cast<int64_t>(impl.itemsize())};
}

Note note_of_step(const Plan& plan, size_t step, int32_t scope) {
  const Step& source = plan.steps[step];
  const Op& op = plan.tape.ops[source.op];
  Note note{.kind = Note::Kind::Step, .site = op.site, .plan = &plan, .caller = scope, .step = step};
  for (const int index : source.kernel ? source.kernel->ops : std::vector{source.op}) {
    add_once(note.scopes, ScopePaths::global().join(scope, plan.tape.ops[index].site.scope));
  }
  if (note.scopes.empty()) note.scopes.push_back(scope);
  if (source.kernel) {
    describe_kernel(note, *source.kernel, plan.tape);
    if (source.kernel->matmul || source.kernel->attention)
      note.results.push_back(operand_of(op.results[0]));  // whose type gives the peak rate
    return note;
  }
  const AtenCall& call = aten_call(op);
  note.name = call.handle.operator_name().name;
  // By position, since a tensor that is given twice is among the op's arguments once.
  for (const AtenCall::Hole& hole : call.holes) {
    for (const int arg : hole.args) {
      if (arg >= 0) note.inputs.push_back(operand_of(op.args[arg]));
    }
  }
  for (const View& view : op.results) {
    if (view.buffer >= 0) note.results.push_back(operand_of(view));
  }
  for (const int arg : op.written) note.results.push_back(operand_of(op.args[arg]));
  return note;
}

}  // namespace respool

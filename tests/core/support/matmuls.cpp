#include "core/support/matmuls.h"

#include <gmock/gmock.h>

#include "kernels/cpu/interpreter.h"
#include "kernels/matmul.h"

namespace respool::testing {
namespace {

Kernel matmul_of(const Op& op) {
  return make_matmul(op.args[0], op.args[1], op.args.size() > 2 ? std::optional(op.args[2]) : std::nullopt,
                     op.results[0]);
}

// Each stage takes the operands as they are at its turn, so a stage that writes another's shows.
void run_matmul(const Kernel& kernel, std::vector<char*> addresses) {
  const Matmul& matmul = kernel.matmul;
  const float* input = reinterpret_cast<float*>(addresses[matmul.input.buffer]) + matmul.input.offset;
  const auto scratch = [&](std::vector<float>& values, const Dims& sizes) {
    values.resize(product(sizes) + 4);
    addresses.push_back(reinterpret_cast<char*>(values.data()));
    return Access{static_cast<BufferId>(addresses.size()) - 1, DType::F32, 0, contiguous_strides(sizes)};
  };
  for (size_t s = kernel.stages.size(); s-- > 0;) {
    Kernel stage = kernel.stages[s];
    const int64_t columns = columns_of(kernel, stage);
    std::array<std::vector<float>, 2> sums;
    for (Node& node : stage.nodes) {
      if (node.code != Opcode::MatmulSum) continue;
      Kernel weight = kernel.weights[s * weights_of_stage(kernel) + node.bits];
      std::vector<float> values;
      weight.stores[0].access = scratch(values, weight.sizes);
      run_on_cpu(weight, addresses, 0, weight.numel());
      std::vector<float>& own = sums.at(node.bits);
      node = {.code = Opcode::Load, .dtype = DType::F32, .access = scratch(own, stage.sizes)};
      for (int64_t i = 0; i < stage.numel(); ++i) {
        for (int64_t k = 0; k < matmul.depth; ++k)
          own[i] += input[i / columns * matmul.input.strides[0] + k] * values[i % columns * matmul.depth + k];
      }
    }
    run_on_cpu(stage, addresses, 0, stage.numel());
  }
}

void run_with_matmuls(const TapeMaker& maker, const Step& step, Memory& memory) {
  const Op& op = maker.tape.ops[step.op];
  if (step.kernel && step.kernel->matmul) return run_matmul(*step.kernel, memory.addresses);
  if (!step.kernel && op.name == "linear") return run_matmul(matmul_of(op), memory.addresses);
  if (step.kernel || maker.lowerings[step.op].empty()) return memory.run(maker.tape, step);
  for (const Kernel& kernel : maker.lowerings[step.op]) memory.run(maker.tape, {step.op, kernel});
}

}  // namespace

View linear(TapeMaker& maker, const View& input, const View& weight, const std::optional<View>& bias) {
  View result = maker.empty({input.sizes[0], weight.sizes[0]});
  Op& op = maker.tape.ops.emplace_back(Op{"linear", std::make_shared<NamedCall>(), {input, weight}, {}, {result}});
  if (bias) op.args.push_back(*bias);
  maker.lowerings.emplace_back();
  return result;
}

std::vector<std::optional<Kernel>> TestTuner::lower(const Tape& tape, const std::vector<Step>& steps) {
  std::vector<std::optional<Kernel>> matmuls(steps.size());
  for (size_t s = 0; s < steps.size(); ++s) {
    if (tape.ops[steps[s].op].name != "linear") continue;
    matmuls[s].emplace(matmul_of(tape.ops[steps[s].op])).ops = {steps[s].op};
  }
  return matmuls;
}

void TestTuner::choose(const Tape&, std::span<MatmulOffer> offers) {
  for (MatmulOffer& offer : offers) offer.kernel.matmul.tiling.rows = accepts(offer);
}

std::vector<Step> checked_matmuls(const TapeMaker& maker, TestTuner tuner, bool saves_memory) {
  std::vector<Step> steps = maker.fused();
  fuse_matmuls(maker.tape, steps, maker.lowerings, tuner, saves_memory);
  Memory expected(maker.tape);
  Memory actual(maker.tape);
  for (int op = 0; op < std::ssize(maker.tape.ops); ++op) run_with_matmuls(maker, {op, std::nullopt}, expected);
  for (const Step& step : steps) run_with_matmuls(maker, step, actual);
  EXPECT_THAT(differences(maker.tape, expected, actual), ::testing::IsEmpty());
  return steps;
}

}  // namespace respool::testing

#pragma once

#include "core/support/tapes.h"

namespace respool::testing {

// Appends input x weight^T + bias, as an op that is left to ATen.
View linear(TapeMaker& maker, const View& input, const View& weight, const std::optional<View>& bias = std::nullopt);

// Lowers each `linear`, and takes the offers that `accepts`.
struct TestTuner final : Tuner {
  std::function<bool(const MatmulOffer&)> accepts = [](const MatmulOffer&) { return true; };

  std::vector<std::optional<Kernel>> lower(const Tape& tape, const std::vector<Step>& steps) override;
  void choose(const Tape& tape, std::span<MatmulOffer> offers) override;
  void choose_algorithms(Tape&, std::vector<Step>&) override {}
};

// Fuses the matmuls, expects the results of the unfused ops, and returns the steps.
std::vector<Step> checked_matmuls(const TapeMaker& maker, TestTuner tuner = {}, bool saves_memory = false);

}  // namespace respool::testing

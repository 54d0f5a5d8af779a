#pragma once

#include <map>

#include "dispatch/eligibility.h"
#include "engine/lower/alternative.h"
#include "plan/plan.h"

namespace respool {

enum class MatmulSamples : uint8_t {
  Ordinary,
  Cancelling,  // the second half of K undoes the first, so a sum is nothing but its rounding errors
  Tiny,        // the results are denormal
  Huge,        // and some overflow
  Special,     // with an infinity and a NaN
};

// Runs a matmul's kernels beside the steps that they would replace, on the current stream and on memory of its own.
// The tape and the offer must outlive it. It throws if the device has no room.
class MatmulTrial {
 public:
  MatmulTrial(const Tape& tape, const MatmulOffer& offer, Extents extents, Precision precision);

  // About what a trial takes.
  static int64_t bytes_for(const Tape& tape, const MatmulOffer& offer);

  // For an offer that replaces one op: its matmul with that op's order along K. The part is 0 if it has no such order.
  Matmul find_order();

  // Fills the operands, and runs the replaced steps. False if such values say nothing at this precision.
  bool expect(MatmulSamples kind);
  bool is_met_by(const Launcher& candidate);
  Launcher replaced() const;

  // For timing. Each launch takes the next copy of the weights, so that it does not find them in L2.
  void copy_weights(int64_t copies);
  int64_t weight_bytes() const;
  void launch(const Launcher& launcher);

 private:
  c10::Storage new_storage(BufferId buffer);
  at::Tensor tensor(const Access& access, Dims sizes);
  void fill(const Kernel& part, double scale);
  void fill(const Access& access, const Dims& sizes, double scale);
  Frame new_frame();
  at::Tensor input();
  at::Tensor weight();
  at::Tensor first_row_of_replaced();
  int64_t find_part();
  at::Tensor corner_in_float64();
  bool is_within_error(Frame& frame);

  const Tape& tape_;
  const MatmulOffer& offer_;
  const Kernel& kernel_;
  Device device_;
  Precision precision_;
  std::vector<std::shared_ptr<char>> memory_;
  std::vector<Launcher> replaced_;
  std::map<BufferId, c10::Storage> operands_;
  std::vector<std::map<BufferId, c10::Storage>> weight_copies_;
  std::map<BufferId, at::Tensor> expected_;
  MatmulSamples kind_ = MatmulSamples::Ordinary;
  std::optional<Frame> timed_;
  size_t launches_ = 0;
  int64_t series_ = 0;
};

}  // namespace respool

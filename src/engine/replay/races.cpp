#include "engine/replay/races.h"

#include <algorithm>
#include <numeric>

#include "base/background.h"
#include "engine/lower/attention.h"
#include "engine/lower/matmul_trial.h"
#include "engine/lower/matmuls.h"
#include "engine/replay/device_timing.h"

namespace respool {
namespace {

// A library's other algorithm must win by more than the noise of timing.
constexpr double kMarginOfLibrary = 0.98;

// Those that are left, by their indices.
class Racers {
 public:
  explicit Racers(std::vector<Launcher> launchers) : launchers_(std::move(launchers)), left_(launchers_.size()) {
    std::iota(left_.begin(), left_.end(), 0);
  }

  // One that refuses the operands is dropped too.
  void keep_if(const std::function<bool(const Launcher&)>& passes) {
    std::erase_if(left_, [&](int racer) {
      background_checkpoint();
      try {
        return !passes(launchers_[racer]);
      } catch (const c10::OutOfMemoryError&) {
        throw;
      } catch (const c10::Error&) {
      } catch (const cuda::Error&) {
      }
      return true;
    });
  }

  bool needs_timing(const Tuning& tuning) const { return !left_.empty() && tuning.form == Tuning::Form::Fastest; }
  int first() const { return left_.empty() ? 0 : left_[0] + 1; }

  int fastest(Device device, const Launcher& usual, double margin,
              const std::function<void(const Launcher&)>& launch) const {
    std::vector<std::function<void()>> ways{[&] { launch(usual); }};
    for (const int racer : left_) ways.emplace_back([&, racer] { launch(launchers_[racer]); });
    std::vector<double> times = time_on_device(device, ways);
    times[0] *= margin;
    const auto winner = std::ranges::min_element(times) - times.begin();
    return winner == 0 ? 0 : left_[winner - 1] + 1;
  }

 private:
  std::vector<Launcher> launchers_;
  std::vector<int> left_;
};

int race_matmuls(const Tuning& tuning, const Tape& tape, const MatmulOffer& offer, Racers racers, double margin) {
  constexpr int64_t kBeyondCache = 96 << 20;
  constexpr int64_t kMaxCopies = 6;
  MatmulTrial trial(tape, offer, tuning.extents, tuning.precision);
  using enum MatmulSamples;
  for (const MatmulSamples kind : {Tiny, Huge, Special, Cancelling, Ordinary}) {
    const bool needs_bare_matmul = kind != Cancelling && kind != Ordinary;
    if (needs_bare_matmul && offer.replaced.size() > 1) continue;
    if (trial.expect(kind)) racers.keep_if([&](const Launcher& racer) { return trial.is_met_by(racer); });
  }
  if (!racers.needs_timing(tuning)) return racers.first();
  const Device device = tape.buffers[offer.kernel.matmul.input.buffer].device;
  const bool has_copies = !tuning.budget && tuning.has_room(device, kBeyondCache);
  trial.copy_weights(has_copies ? std::min(divide_up(kBeyondCache, trial.weight_bytes()), kMaxCopies) : 1);
  return racers.fastest(device, trial.replaced(), margin, [&](const Launcher& racer) { trial.launch(racer); });
}

}  // namespace

int race_kernels(const Tuning& tuning, const Tape& tape, const MatmulOffer& offer, const std::vector<Kernel>& kernels) {
  std::vector<Alternative> alternatives(kernels.size());
  for (size_t i = 0; i < kernels.size(); ++i) alternatives[i].kernel = kernels[i];
  return race_matmuls(tuning, tape, offer, Racers(launchers_of(tape, alternatives, Extents::Fixed)), 1);
}

int race_alternatives(const Tuning& tuning, const Tape& tape, int op, const std::vector<Alternative>& alternatives) {
  Racers racers(launchers_of(tape, alternatives, Extents::Fixed));
  if (std::optional<Kernel> matmul = as_matmul(tape, tape.ops[op]))
    return race_matmuls(tuning, tape, {std::move(*matmul), {{op}}}, std::move(racers), kMarginOfLibrary);
  AttentionTrial trial(tape, tape.ops[op], as_attention(tape, tape.ops[op]).value(), tuning.precision);
  racers.keep_if([&](const Launcher& racer) { return trial.is_met_by(racer); });
  if (!racers.needs_timing(tuning)) return racers.first();
  return racers.fastest(tape.buffers[tape.ops[op].results[0].buffer].device, launcher_of(tape.ops[op]),
                        kMarginOfLibrary, [&](const Launcher& racer) { trial.launch(racer); });
}

}  // namespace respool

#pragma once

#include <unordered_set>

#include "base/background.h"
#include "base/hash.h"
#include "base/lru_cache.h"
#include "engine/replay/program.h"
#include "frontend/script/script.h"

namespace respool {

class ScriptRun;

// The programs of a script's segments. At a new size, the first segment of a form runs as it is and is recorded, and
// the others of that form run its program. That is fused if its kernels are compiled and tried already, and any that
// is not is prepared for later. Each set of kernels is compared with the segment's own ops before it is used.
class SegmentPrograms {
 public:
  SegmentPrograms(const Script& script, bool in_background);

  // Whether the segment is done, or has failed. Nothing if it has not started, and is to run as it is.
  std::optional<bool> run(const Segment& segment, ScriptRun& run);

  // How many segments have run fused.
  int64_t fused_runs() const { return fused_runs_; }
  const FailedTrials& failed_trials() const { return failed_trials_; }

 private:
  struct Output {
    py::object number;  // or else a tensor
    View view;
    std::optional<View> base;  // if it is a view of a temporary
    int input = -1;            // or of this input of the segment
  };
  struct Built {
    Program program;
    std::vector<Output> outputs;
  };
  struct Size {
    int64_t sightings = 0;
    bool is_final = false;  // its program, or the lack of one
    std::shared_ptr<const Built> built;
  };
  struct Form {
    int64_t uses = 0;  // in one run
    int64_t quick_builds = 0;
    int64_t slow_builds = 0;
    std::optional<Pending<void>> preparing;
    std::unordered_set<size_t> checked;  // hashes of sets of compiled kernels
  };
  using Key = std::vector<int64_t>;

  std::shared_ptr<Size> find_size(const Form& form, Key key);
  static bool is_worth_building(Form& form, Size& size);
  static bool is_worth_fusing(const Form& form, const Size& size);
  bool record(const Segment& segment, ScriptRun& run, std::span<const Input> inputs, Size& size);
  Program build(Recording recording, Form& form, Size& size) const;
  static bool run_built(const Built& built, const Segment& segment, ScriptRun& run, std::span<const Input> inputs);
  static bool gives_same_bits(const Program& program, std::span<const Input> inputs,
                              std::span<const at::Tensor> expected);

  static constexpr size_t kMaxSizes = 8192;
  static constexpr size_t kMaxPassingSizes = 128;

  bool in_background_;
  std::vector<Form> forms_;
  LruCache<Key, std::shared_ptr<Size>, WordsHash> sizes_{kMaxSizes};
  LruCache<Key, std::shared_ptr<Size>, WordsHash> passing_sizes_{kMaxPassingSizes};
  LruCache<size_t, int64_t> sightings_{kMaxSizes};  // by the hash of a key that is not among those
  int64_t fused_runs_ = 0;
  FailedTrials failed_trials_;
};

}  // namespace respool

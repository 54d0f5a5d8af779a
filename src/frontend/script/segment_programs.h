#pragma once

#include <unordered_set>

#include "base/background.h"
#include "base/hash.h"
#include "base/lru_cache.h"
#include "engine/replay/program.h"
#include "frontend/script/script.h"

namespace respool {

class ScriptRun;

// The fused kernels of a script's segments. At a new size, the first segment of a form runs as it is and is recorded,
// and the others of that form run its program. That takes kernels that are compiled and tried already: any that is
// not is prepared for later sizes. Each set of kernels is compared with the segment's own ops before it is used.
class SegmentPrograms {
 public:
  SegmentPrograms(const Script& script, bool in_background);

  // Whether the segment is done, or has failed. Nothing if it has not started, and is to run as it is.
  std::optional<bool> run(const Segment& segment, ScriptRun& run);

  // How many segments have run fused.
  int64_t fused_runs() const { return fused_runs_; }

 private:
  struct Output {
    py::object number;  // or else a tensor
    View view;
    std::optional<View> base;  // if it is a view of a temporary
    int input = -1;            // or of this input of the segment
  };
  struct Fused {
    Program program;
    std::vector<Output> outputs;
  };
  struct Size {
    int64_t ops_seen = 0;
    bool is_refused = false;
    std::shared_ptr<const Fused> fused;
  };
  struct Form {
    int64_t ops_in_call = 0;  // of all segments of the form
    int64_t quick_builds = 0;
    int64_t slow_builds = 0;
    std::optional<Pending<Program>> preparing;
    std::unordered_set<size_t> checked;  // hashes of sets of compiled kernels
  };
  using Key = std::vector<int64_t>;

  bool is_worth_building(Form& form, Size& size, const Segment& segment);
  bool record(const Segment& segment, ScriptRun& run, std::span<const Input> inputs, Size& size);
  std::optional<Program> build(Recording recording, Form& form);
  static bool run_fused(const Fused& fused, const Segment& segment, ScriptRun& run, std::span<const Input> inputs);
  static bool gives_same_bits(const Program& program, std::span<const Input> inputs, std::span<const at::Tensor> expected);

  static constexpr size_t kMaxSizes = 2048;

  bool in_background_;
  std::vector<Form> forms_;
  LruCache<Key, std::shared_ptr<Size>, WordsHash> sizes_{kMaxSizes};
  int64_t fused_runs_ = 0;
};

}  // namespace respool

#pragma once

#include <unordered_map>

#include "base/hash.h"
#include "base/lru_cache.h"
#include "frontend/region/guarded_plan.h"
#include "frontend/script/script_run.h"

namespace respool {

// The body has failed, and cannot run again.
struct ScriptFailed {};

// With no plan. Throws ScriptFailed.
void run_script(PythonCall& call, ScriptRun& run, const ScriptRun::Way& way);

// The plans of one script, for the sizes that keep coming. Each stands for the script's body, or for one stretch of it,
// from which it is recorded and against which it is verified, with no Python.
class SizePlans {
 public:
  // What the size plans of one model may hold, on the host and on its devices, apart from their shared scratch.
  static constexpr int64_t kMaxBytes = 512 << 20;

  explicit SizePlans(const Session& session) : bytes_of_model_(session.plan_bytes) {}
  SizePlans(const SizePlans&) = delete;
  SizePlans& operator=(const SizePlans&) = delete;
  ~SizePlans();

  using Key = std::vector<int64_t>;
  // After the run's head: the layouts of the arguments, and the numbers that the body needs.
  static Key key_of(const PythonCall& call, ScriptRun& run);

  // A plan's effects cannot be undone once it has replayed.
  enum class Effects : uint8_t {
    Allowed,
    IfUndisturbed,  // the script goes on to edit what it has read, so nothing else may change that meanwhile
    Forbidden,
  };
  // Recording, verifying and capturing a plan takes about as long as so many of its replays save: over the script, and
  // over one whose steady stretches have plans.
  static constexpr int64_t kSightingsThatRepay = 6;
  static constexpr int64_t kSightingsThatRepayOverStretches = 24;
  struct Leave {
    bool to_warm_up;
    Effects effects;
    int64_t sightings_that_repay = kSightingsThatRepay;
  };
  struct Result {
    std::shared_ptr<GuardedPlan> plan;  // that has replayed, if any
    bool has_recorded = false;
  };
  // Gives the run its outputs: through the size's plan, or by running the body to record, verify or time one. Nothing
  // if it has done neither. Throws ScriptFailed.
  std::optional<Result> run(const Key& key, PythonCall& call, ScriptRun& run, const ScriptRun::Way& way,
                            const StateGuards& guards, Leave leave);

  // Counts a call that no plan has taken.
  void count(const Key& key) { note_sighting(key); }
  // True once a plan has been dropped since the values that it reads keep changing.
  bool has_diverged() const { return has_diverged_; }

  bool empty() const { return entries_.empty(); }
  std::vector<std::shared_ptr<GuardedPlan>> plans() const;

 private:
  struct Entry {
    std::shared_ptr<GuardedPlan> plan;
    int64_t bytes = 0;
    int64_t last_call = 0;
    int64_t divergences = 0;
  };
  struct Sightings {
    int64_t count = 0;
    int64_t last_call = 0;
    int64_t gap = 0;  // calls of the script between the last two
  };

  // The plan if it has replayed, null if the script has run, and nothing if the call is not served.
  std::optional<std::shared_ptr<GuardedPlan>> serve(const Key& key, PythonCall& call, ScriptRun& run,
                                                    const ScriptRun::Way& way, Leave leave);
  // Counts a call. True if the size's calls so far would have repaid a plan.
  bool is_due(const Key& key, int64_t sightings_that_repay);
  // Runs the body under a recorder, and makes a plan of that. False if the body fails.
  bool record(const Key& key, PythonCall& call, ScriptRun& run, const StateGuards& guards);
  void drop(const Key& key, const std::shared_ptr<GuardedPlan>& plan);
  const Sightings& note_sighting(const Key& key);
  bool make_room(const Sightings& newcomer);
  void note_bytes(Entry& entry, int64_t bytes);

  static constexpr size_t kMaxSightings = 4096;

  std::shared_ptr<int64_t> bytes_of_model_;
  std::unordered_map<Key, Entry, WordsHash> entries_;
  LruCache<size_t, Sightings> sightings_{kMaxSightings};  // by hash
  int64_t calls_ = 0;
  int64_t unrepaid_ = 0;  // plans that have not yet replayed often enough
  int64_t usual_bytes_ = 0;
  bool has_diverged_ = false;
};

}  // namespace respool

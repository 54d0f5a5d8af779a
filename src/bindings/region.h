#pragma once

#include <array>
#include <memory>

#include "bindings/invocation.h"
#include "plan/backoff.h"
#include "stream/forks.h"

namespace respool {

class Tracer;
class Variant;

// A module or a function that can replay on its own. A kind of call goes through four stages, each a call of the
// user's: it is recorded, recorded again and compared, verified, and from then on replayed. While a region is on
// that way the regions inside it stand aside; while it has given up they take over.
class Region {
 public:
  Region(std::shared_ptr<Session> session, bool is_root);
  ~Region();

  py::object call(const Invocation& call);

  // Whether a trusted plan would take the call. It runs nothing, which lets a benchmark time the guards alone.
  bool would_replay(const Invocation& call);

  // True while this thread is inside the call of any region.
  static bool is_in_call();

  py::dict describe() const;
  py::list list_plans() const;
  // Lists, for the garbage collector, the references that could lead back to the model.
  int traverse(visitproc visit, void* arg) const;
  const std::shared_ptr<Session>& session() const { return session_; }
  // The entries of submodules that are taken off them until this root's rest ends, so that their calls cost nothing.
  const std::vector<py::object>& sleepers() const { return sleepers_; }
  bool replayed_last_call() const { return last_replayed_; }
  bool is_root() const { return is_root_; }

 private:
  static constexpr size_t kMostCandidates = 8;

  // A kind of call that has been recorded once.
  struct Candidate {
    Signature signature;
    Recording recording;
    CodeSet code;
  };

  // What a kind of call was changing when the region gave up.
  struct Effect {
    Signature signature;
    Witness witness;
    Refusal cause;
  };

  py::object dispatch(const Invocation& call);
  py::object try_variants(const Invocation& call, const CallKey& key, bool may_verify);
  void count_replay(const std::shared_ptr<Variant>& variant);
  py::object verify(const Invocation& call, const CallKey& key, const std::shared_ptr<Variant>& variant);
  py::object reconsider(const Invocation& call, const std::shared_ptr<Variant>& variant);
  py::object check_arguments(const Invocation& call, const CallKey& key);
  py::object check_effect(const Invocation& call, const CallKey& key);
  bool is_first_sight(const Invocation& call, const CallKey& key);
  py::object record(const Invocation& call, const CallKey& key);
  void consider(const Invocation& call, const CallKey& key, Tracer& tracer, std::optional<Snapshot> before,
                const CodeSet& expected, PyObject* result);
  Refusal cause_of_miss(const CallKey& key, std::optional<Site> value_read_at) const;
  void add(const Invocation& call, const CallKey& key, std::shared_ptr<Variant> variant);
  py::object run_eagerly(const Invocation& call);
  void fall_asleep(const Invocation& call);
  void wake_sleepers();

  // Counts a wasted attempt. The cause is reported if it is certain, or if the region now gives up.
  void strike(const Invocation& call, Refusal cause, int cost);
  void report(const Invocation& call, Refusal cause);
  Backoff& backoff();
  bool is_observed() const { return observer_ != 0 && !stream::is_left_behind(observer_); }

  std::shared_ptr<Session> session_;
  bool is_root_;
  std::vector<std::shared_ptr<Variant>> variants_;  // the most recently used first
  std::vector<Candidate> candidates_;               // the oldest first
  std::array<Backoff, 2> backoffs_;                 // without grad, and with
  std::optional<Refusal> refusal_;                  // why the last call ran eager
  std::optional<Site> diverged_;                    // where a host read last gave a new value
  std::shared_ptr<const Effect> effect_;
  std::optional<std::vector<Signature>> sighted_;  // since it gave up on arguments that keep changing
  std::vector<py::object> sleepers_;
  Site entry_;
  stream::ThreadId observer_ = 0;  // the thread that is recording or verifying it
  bool changes_arguments_ = false;  // that is why it last gave up
  bool last_replayed_ = false;
  bool last_audited_ = false;
  int64_t recordings_ = 0;
  int64_t op_count_ = 0;  // of the last recording
  int64_t calls_ = 0;
  int64_t replayed_calls_ = 0;
};

}  // namespace respool

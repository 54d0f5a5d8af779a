#pragma once

#include <ATen/record_function.h>

#include <atomic>
#include <deque>
#include <functional>
#include <unordered_map>

#include "base/stopwatch.h"
#include "engine/profile/notes.h"
#include "engine/profile/undo_log.h"

namespace respool {

class Frame;

// Follows one thread through its modules, signposts, ops and steps. While it is marking, it wraps each of them in a
// span of torch's profiler, named "respool#N", and keeps the Nth note about it. The profiler ties kernels to spans.
class Profile {
 public:
  enum class Mode : uint8_t {
    Follow,     // follow only the scopes
    LogWrites,  // follow the scopes, and keep an undo log
    MarkCall,   // mark the call, and nothing inside it
    Mark,
    MarkSteps,   // mark the steps of plans that would run as graphs
    MarkPython,  // mark the model's Python, and not the engine's warm-up around it
  };
  // Torch itself uses this kind of span only in TorchScript's static runtime, so the profiler can take it alone.
  static constexpr at::RecordScope kSpanKind = at::RecordScope::STATIC_RUNTIME_OP;

  // `locate` gives the line that is running. It is called without the GIL.
  explicit Profile(std::function<Site()> locate) : locate_(std::move(locate)) {}

  // This thread's profile, between `begin` and `end`. With no profile running, this costs one load.
  static Profile* current() { return running_.load(std::memory_order_relaxed) > 0 ? of_thread() : nullptr; }

  void name_module(const void* module, std::string path);

  // These bracket each call of the model. A profile may be ended early, from inside the call.
  void begin(Mode mode);
  void end();

  // These return the depth that `leave` goes back to.
  size_t enter_module(const void* module);
  size_t enter_signpost(std::string name);
  void leave(size_t depth);

  bool allows_graphs() const { return mode_ != Mode::MarkSteps; }
  // True while it takes times, which no extra run of the model may disturb.
  bool is_measuring() const { return mode_ >= Mode::MarkCall; }
  size_t depth() const { return open_.size(); }
  // The ScopePaths number of the scopes that were entered beyond `depth`.
  int32_t path_below(size_t depth) const;

  UndoLog& undo_log() { return undo_log_; }
  std::deque<Note> take_notes() { return std::exchange(notes_, {}); }
  // The devices of the results that the undo log has seen.
  const std::vector<c10::Device>& devices() const { return devices_; }
  // How long the model's Python ran in the last call under MarkPython, in microseconds.
  double python_time() const { return python_time_; }

  class Mark;
  class PythonPart;
  class ScriptedCall;

 private:
  using Span = std::unique_ptr<at::RecordFunction>;
  struct Open {
    int32_t label;  // -1 for the call itself
    int32_t path;
    Span span;
  };
  struct Operator {
    std::optional<c10::OperatorHandle> handle;
    bool is_idle = false;  // it only ever views or allocates
  };
  struct RunningOp;

  static Profile* of_thread();
  static std::unique_ptr<at::ObserverContext> on_op(const at::RecordFunction& function);
  static void after_op(const at::RecordFunction& function, at::ObserverContext* context);
  const Operator& operator_of(const at::RecordFunction& function);
  void finish_op(const at::RecordFunction& function, RunningOp& op);
  size_t enter(int32_t label);
  Span open_span(Note note);
  bool sees_ops() const { return mode_ == Mode::LogWrites || mode_ >= Mode::Mark; }
  bool is_marking() const { return mode_ >= Mode::Mark && inside_ops_ == 0 && !is_paused_; }
  bool enter_python();
  void leave_python(double microseconds);

  static inline std::atomic<int> running_ = 0;

  std::function<Site()> locate_;
  Mode mode_ = Mode::Follow;
  at::CallbackHandle callback_ = 0;
  std::unordered_map<const void*, int32_t> modules_;     // their labels
  std::unordered_map<const char*, Operator> operators_;  // by the address of the schema's name
  std::vector<Open> open_;
  int inside_ops_ = 0;
  int inside_plans_ = 0;
  bool is_paused_ = false;  // under MarkPython, outside the model's Python
  double python_time_ = 0;
  std::optional<Site> scripted_site_;
  std::deque<Note> notes_;
  UndoLog undo_log_;
  std::vector<c10::Device> devices_;
};

// Tells this thread's profile, if it has one, that a module's own Python is running.
class Profile::PythonPart {
 public:
  PythonPart() {
    if (Profile* profile = current(); profile && profile->enter_python()) watch_.emplace();
  }
  PythonPart(const PythonPart&) = delete;
  PythonPart& operator=(const PythonPart&) = delete;
  ~PythonPart() {
    if (!watch_) return;
    if (Profile* profile = current()) profile->leave_python(watch_->microseconds());
  }

 private:
  std::optional<Stopwatch> watch_;
};

// Tells a profile in which scopes and on which line the model made the call that a script now makes.
class Profile::ScriptedCall {
 public:
  ScriptedCall(Profile& profile, Site site);
  ScriptedCall(const ScriptedCall&) = delete;
  ScriptedCall& operator=(const ScriptedCall&) = delete;
  ~ScriptedCall();

 private:
  size_t depth_;
};

// Tells this thread's profile, if it has one, about a part of a replay.
class Profile::Mark {
 public:
  struct Run {};
  struct Wait {};

  // The ops that a run needs for itself are not the model's.
  explicit Mark(Run) {
    if (Profile* profile = current()) ++*(counter_ = &profile->inside_plans_);
  }
  explicit Mark(Wait) {
    if (Profile* profile = current()) open_wait(*profile);
  }
  Mark(const Plan& plan, size_t step, Frame& frame) {
    if (Profile* profile = current()) open_step(*profile, plan, step, frame);
  }
  // The launch of a graph that holds a step for each slot, from `first` on.
  Mark(const Plan& plan, size_t first, const Schedule& slots) {
    if (Profile* profile = current()) open_graph(*profile, plan, first, slots);
  }
  Mark(const Mark&) = delete;
  Mark& operator=(const Mark&) = delete;
  ~Mark() {
    if (counter_) --*counter_;
  }

 private:
  void open_wait(Profile& profile);
  void open_step(Profile& profile, const Plan& plan, size_t step, Frame& frame);
  void open_graph(Profile& profile, const Plan& plan, size_t first, const Schedule& slots);

  int* counter_ = nullptr;
  Span span_;
};

}  // namespace respool

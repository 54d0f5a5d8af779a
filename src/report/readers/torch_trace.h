#pragma once

#include <deque>
#include <unordered_map>

#include "report/io/json_stream.h"
#include "report/model/trace.h"
#include "report/readers/torch_categories.h"
#include "report/readers/traced_cost.h"

namespace respool::report {

// Turns the events of a torch.profiler trace into a section. A kernel is tied to the call that launched it by their
// ids, and that call to its op and its modules by how they nest on the host. In a trace without kernels the CPU is the
// device, and the outermost ops are its events.
class TorchTrace {
 public:
  // What is known about a span of the host's time.
  struct Note {
    enum class Role : uint8_t { Op, Module, Annotation, Function, Wait, Launch, GraphLaunch, OtherCall };
    Role role = Role::Op;
    Event event;
  };

  // With `marks`, only the spans named "respool#N" count as ops and modules, and each has the Nth note.
  explicit TorchTrace(Report& report, std::vector<Note> marks = {}) : report_(report), marks_(std::move(marks)) {}

  void add(Json event);
  Section finish(std::string name);

  // These are valid after `finish`.
  bool is_graph() const { return graph_kernels_ * 2 > std::ssize(kernels_); }
  bool has_kernels() const { return !kernels_.empty(); }
  int64_t marks_seen() const { return marks_seen_; }
  // The index of the first event under each mark that no other encloses.
  const std::vector<size_t>& outermost_marks() const { return outermost_marks_; }

  // For an imported trace. `names` are those of its devices, by id.
  std::string device(const std::map<int32_t, std::string>& names) const;
  std::vector<std::string> omissions() const;
  std::string why_empty() const;

 private:
  struct Span {
    double start;
    double end;
    const Note* note;
    int64_t id;  // an op's external id, or a launch's correlation
    int32_t thread;
    ScopeId scope = kNoScope;
    int32_t op = -1;  // the span of the op that it belongs to
    Name where;
  };
  struct Kernel {
    double start;
    double duration;
    int64_t external;
    int64_t correlation;
    double bytes;
    Name name;
    Name grid;
    int32_t device;
    int32_t stream;
    uint32_t launch;
    bool is_copy;
    bool is_inbound;  // a copy from the host
  };
  struct Amount {
    int64_t count = 0;
    double time = 0;
  };
  struct Fields;
  using Issued = std::vector<std::pair<double, Event>>;  // each with the time at which the host issued it

  void add_call(const Fields& fields);
  void add_python(const Fields& fields);
  void add_kernel(const Fields& fields, Category::Kind kind);
  void add_span(const Fields& fields, const Note* note, int64_t id);
  const Note* plain_note(Note::Role role, std::string_view name);
  const Note* op_note(const Fields& fields);
  void nest_spans();
  void count_flops();
  Event event_in(const Span& span) const;
  bool is_marked(double time) const;
  void issue_cpu_ops(Issued& issued);
  void measure_callers(const Issued& issued);
  int64_t issue_kernels(Issued& issued);
  void issue_annotations(Issued& issued);
  bool used_accelerator() const;
  std::string why_no_kernels() const;
  std::string unread_text() const;

  Report& report_;
  std::vector<Note> marks_;
  std::unordered_map<std::string, Note, TextHash, std::equal_to<>> notes_;
  std::string key_;
  std::map<std::pair<int64_t, int64_t>, int32_t> threads_;
  std::deque<Span> spans_;
  std::deque<Kernel> kernels_;
  std::unordered_map<int32_t, Flops> flops_;  // by the span of an op, with those of the ops inside it
  int64_t launches_ = 0;
  int64_t impossible_ = 0;
  int64_t graph_kernels_ = 0;
  int64_t marks_seen_ = 0;
  std::vector<std::pair<double, double>> outermost_;  // the starts and ends of the marks that no other encloses
  std::vector<size_t> outermost_marks_;

  // What `device` and `omissions` tell of.
  std::string_view accelerator_;
  std::map<std::string, Amount, std::less<>> unread_;  // by category
  Amount unlaunched_;
  int64_t counters_ = 0;
  bool only_views_ = false;
  double outer_time_ = 0;  // of the outermost ops on a CPU
  double op_time_ = 0;     // of the ops that became events
  Name longest_caller_;
};

}  // namespace respool::report

#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <functional>
#include <memory>
#include <span>

#include "engine/aten/collectives.h"
#include "engine/aten/recording.h"

namespace respool {

// Writes down the ATen ops that this thread runs between construction and `stop`. The ops run as they would have, and
// nothing that cannot be recorded raises: it becomes the fallback reason.
class Recorder {
 public:
  enum class Source : uint8_t { Model, Script };

  // `locate` says where the model is. It is called without the GIL.
  // With a `leader`, which must outlive it, it makes a mock run of that recording (mock_kernels.h). Once that has a
  // fallback reason, each op raises.
  Recorder(std::span<const Input> inputs, std::function<Site()> locate, const Recording* leader = nullptr,
           Source source = Source::Model);
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;
  ~Recorder();

  void stop();

  // Once there is a fallback reason: takes the recorder's dispatch key off the thread, or puts it back. The ops in
  // between are not counted.
  static void look_away(bool is_away);

  // Makes the call fall back to eager. The first reason is kept.
  void refuse(FallbackReason fallback_reason);
  const std::optional<FallbackReason>& fallback_reason() const;

  // Python has read all of the tensor's values.
  void note_read(const at::Tensor& tensor);
  bool is_mock() const;
  // In a mock run: the values that the last such tensor stands for. Otherwise undefined.
  at::Tensor last_read() const;

  // Where a tensor lies, if an op has touched its storage.
  std::optional<View> find(const at::Tensor& tensor);
  bool is_temporary(const at::Tensor& tensor);

  // Declares a tensor that the call returns. Returns its index among the outputs, or nothing once there is a fallback
  // reason.
  std::optional<size_t> add_output(const at::Tensor& tensor);

  // View ops count, and so do the ops after a fallback reason was found.
  int64_t op_count() const;
  // The ops on the tape so far.
  size_t tape_size() const;
  // True if an op has changed the layout of an argument or of state, even if another has changed it back.
  bool has_reshaped_older() const;

  // True while an op's kernel runs. Whatever happens in there is repeated by replaying the op.
  bool inside_op() const;

  // True while an op runs that is recorded as the ops that it calls.
  bool inside_composite_op() const;

  // True if the call found autocast's cache in use, and leaves its casts there.
  bool shares_autocast_cache() const;

  // From now on an op that Python carries out, as a tensor subclass or a kernel of torch.library's does, is recorded as
  // the ops which that Python calls. The caller has to trace it, and to call `enter_python` at each of its frames.
  void follow_into_python();
  void enter_python();
  struct PythonOp {
    const c10::OperatorHandle& handle;
    // It is refused unless the caller sets this, once it has seen the kernel: Python can register any callable.
    bool is_accounted_for;
  };
  // The innermost such op that is running, or null.
  PythonOp* op_in_python() const;

  // The log, which must outlive the recorder, gets each collective from now on.
  void log_collectives(CollectiveLog& log);

  // The watcher gets the results of each op from now on.
  void watch_results(std::function<void(c10::ArrayRef<c10::IValue>)> watcher);

  const Recording& recording() const;
  Recording take();

  static bool is_recording();
  // And it is neither inside an op nor has given up.
  static bool is_taking_ops();
  static bool is_mocking();
  static void refuse_on_thread(const std::string& reason);

  // Why recording does not work with this torch, or nothing.
  static std::optional<std::string> self_test();

  class Impl;

 private:
  std::unique_ptr<Impl> impl_;
};

}  // namespace respool

#pragma once

#include <ATen/core/Tensor.h>

#include <unordered_map>

#include "engine/record/recorder.h"
#include "frontend/cpython/python.h"

// A recast is `module.to(wider)` and then `module.to(dtype)` back again, as layerwise casting does around each forward.
// That leaves each weight with its old bits in new memory. Within a RecastScope it gets its old memory back instead, so
// the call has no effect, and a plan or a budget keeps the weight. Nobody can tell, unless another tensor shares it.
namespace respool {

// The weights of one model that have been recast.
class RecastWeights {
 public:
  void add(const c10::Storage& storage);
  // A function that counts those whose memory is shared. A call would end that, and a replay would not.
  const py::object& sharing_getter();

  bool are_planned = false;  // so each run of the Python has to leave them where they are

 private:
  using Storages = std::unordered_map<const void*, c10::weak_intrusive_ptr<c10::StorageImpl>>;
  std::shared_ptr<Storages> storages_ = std::make_shared<Storages>();
  py::object getter_;
};

class RecastScope {
 public:
  // `recorder` is that of the call, if it is being recorded.
  explicit RecastScope(RecastWeights& weights, Recorder* recorder = nullptr);
  RecastScope(const RecastScope&) = delete;
  RecastScope& operator=(const RecastScope&) = delete;
  ~RecastScope();

  bool has_recorded_any() const { return !recorded_.empty(); }
  // True if the tape shows that each weight would come back the same, whatever its values.
  bool are_lossless(const Tape& tape) const;

 private:
  struct Recast {
    View old;
    View last;
  };

  static int on_assignment(PyObject* tensor, PyObject* value, void* closure);
  // What the tensor is to get in the value's place, or undefined.
  at::Tensor substitute(const at::Tensor& tensor, const at::Tensor& value);

  RecastWeights& weights_;
  Recorder* recorder_;
  RecastScope* outer_;
  std::vector<std::pair<at::Tensor, at::Tensor>> widened_;  // each with its old data
  std::vector<Recast> recorded_;
};

}  // namespace respool

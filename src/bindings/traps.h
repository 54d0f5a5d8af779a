#pragma once

#include "engine/recorder.h"

namespace respool {

// While it lives, tells this thread's recorder of the tensor methods that reach memory behind the dispatcher's back:
// `tolist` is a host read, and a raw pointer is a refusal. It also catches calls that come from C, as Triton's do.
class Traps {
 public:
  Traps(Recorder& recorder, std::function<Site()> locate);
  Traps(const Traps&) = delete;
  Traps& operator=(const Traps&) = delete;
  ~Traps();

  void spring(std::string_view method, const at::Tensor& tensor);

 private:
  Recorder& recorder_;
  std::function<Site()> locate_;
};

}  // namespace respool

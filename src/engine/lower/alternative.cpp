#include "engine/lower/alternative.h"

namespace respool {

std::vector<Launcher> launchers_of(const Tape& tape, const std::vector<Alternative>& ways, Extents extents) {
  std::vector<const Kernel*> kernels;
  for (const Alternative& way : ways) {
    if (way.kernel) kernels.push_back(&*way.kernel);
  }
  const std::vector<ReadyKernel> ready = ReadyKernel::prepare(kernels, tape.buffers, extents);
  std::vector<Launcher> launchers;
  launchers.reserve(ways.size());
  for (auto next = ready.begin(); const Alternative& way : ways)
    launchers.push_back(way.kernel ? launcher_of(*next++) : launcher_of(way.op));
  return launchers;
}

}  // namespace respool

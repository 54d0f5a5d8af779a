#include "tape/tape.h"

#include <algorithm>

#include "base/add_once.h"
#include "base/hash.h"

namespace respool {

std::vector<BufferId> Op::reads() const {
  std::vector<BufferId> buffers;
  buffers.reserve(args.size());
  for (const View& arg : args) buffers.push_back(arg.buffer);
  return buffers;
}

std::vector<BufferId> Op::writes() const {
  std::vector<BufferId> buffers;
  buffers.reserve(written.size() + results.size());
  for (int arg : written) buffers.push_back(args[arg].buffer);
  for (const View& result : results) {
    if (result.buffer >= 0) buffers.push_back(result.buffer);
  }
  return buffers;
}

size_t hash_of(const Op& op) {
  size_t hash = op.call->hash();
  mix(hash, op.name);
  for (const View& arg : op.args) {
    mix(hash, arg.buffer, arg.native_type, arg.offset);
    for (size_t d = 0; d < arg.sizes.size(); ++d) mix(hash, arg.sizes[d], arg.strides[d]);
  }
  return hash;
}

std::vector<BufferId> written_older_buffers(const Tape& tape) {
  std::vector<BufferId> written;
  std::vector<bool> is_written(tape.buffers.size());
  for (const Op& op : tape.ops) {
    for (const int arg : op.written) {
      const BufferId buffer = op.args[arg].buffer;
      if (tape.buffers[buffer].is_external() && !is_written[buffer]) written.push_back(buffer);
      is_written[buffer] = true;
    }
  }
  return written;
}

std::vector<Device> accelerators_of(const Tape& tape) {
  std::vector<Device> devices;
  for (const Buffer& buffer : tape.buffers) {
    if (!buffer.device.is_cpu()) add_once(devices, buffer.device);
  }
  return devices;
}

std::optional<size_t> first_difference(const Tape& a, const Tape& b) {
  const size_t common = std::min(a.ops.size(), b.ops.size());
  for (size_t i = 0; i < common; ++i) {
    const Op& x = a.ops[i];
    const Op& y = b.ops[i];
    if (x.name != y.name || x.args != y.args || x.results != y.results || !x.call->same_as(*y.call)) return i;
  }
  if (a.ops.size() != b.ops.size() || a.buffers != b.buffers) return common;
  return std::nullopt;
}

}  // namespace respool

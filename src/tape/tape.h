#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tape/view.h"

namespace respool {

struct Device {
  enum class Kind : uint8_t { Cpu, Cuda, Other };
  Kind kind = Kind::Cpu;
  int8_t native_type = 0;  // torch's DeviceType; opaque here
  int8_t index = -1;

  bool is_cpu() const { return kind == Kind::Cpu; }
  bool is_cuda() const { return kind == Kind::Cuda; }
  bool operator==(const Device&) const = default;
};

// One storage. Aliasing between tensors is exactly the sharing of a buffer.
struct Buffer {
  enum class Kind : uint8_t {
    Input,      // the part of a storage that the call's arguments cover
    State,      // a weight, or any other tensor that exists before the call
    Constant,   // the same bytes on every call
    Temporary,  // allocated during the call
  };
  Kind kind = Kind::Temporary;
  Device device;
  int64_t bytes = 0;
  int32_t alignment = 16;  // that its first byte has on every call
  bool escapes = false;    // the call returns a view of it

  // Whether a write to it can be seen without going through the call's results.
  bool is_external() const { return kind == Kind::Input || kind == Kind::State; }
  bool outlives_call() const { return kind != Kind::Temporary || escapes; }
  bool operator==(const Buffer&) const = default;
};

// An operator with its non-tensor arguments. The engine knows what is inside.
class Call {
 public:
  virtual ~Call() = default;
  virtual bool same_as(const Call& other) const = 0;
  virtual size_t hash() const = 0;  // equal for calls that are the same
};

// Where in the model an op was called: indices into the tables of whoever drove the recording.
struct Site {
  int32_t scope = -1;
  int32_t file = -1;
  int32_t line = 0;
  bool is_handled = false;  // the model's own code would see an error of the op's
};

struct Traits {
  bool random = false;     // draws from a generator
  bool host_read = false;  // Python saw a value or a shape that depends on data: replay must compare it
  bool may_raise = false;  // can fail on its data, so it matters even if its results are unused
  bool syncs = false;      // waits for the device, so a graph cannot hold it
  bool pointwise = false;
  bool collective = false;  // other processes take part, so it runs once for each time that eager runs it
  bool foreign = false;     // from outside ATen; whether a graph can hold it is found by trying
  bool operator==(const Traits&) const = default;
};

struct Op {
  std::string name;  // "add.Tensor"
  std::shared_ptr<const Call> call;
  std::vector<View> args;     // its distinct tensor arguments
  std::vector<int> written;   // the args that it changes
  std::vector<View> results;  // its tensor results; `buffer` is -1 for those that it did not allocate
  Traits traits;
  Site site;

  std::vector<BufferId> reads() const;
  std::vector<BufferId> writes() const;  // changed or allocated
};

// A hash of the op's name, call and args, but not of its results.
size_t hash_of(const Op& op);

struct Tape {
  std::vector<Buffer> buffers;  // the inputs come first, in order
  std::vector<Op> ops;
};

// The inputs and the state that the tape's ops write, each once.
std::vector<BufferId> written_older_buffers(const Tape& tape);

// The devices other than the CPU that the tape uses.
std::vector<Device> accelerators_of(const Tape& tape);

// The index of the first op at which two tapes part (the count of ops if only their buffers do), or nothing.
std::optional<size_t> first_difference(const Tape& a, const Tape& b);

}  // namespace respool

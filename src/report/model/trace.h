#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

// The model that every reader fills and every writer reads. Times are in microseconds.
namespace respool::report {

inline constexpr int kFormatVersion = 1;
inline constexpr double kLongestTime = 3600e6;  // that an op or a gap can take

// A string in a report's pool. Equal strings have one address.
class Name {
 public:
  Name() = default;
  std::string_view operator*() const { return text_ ? std::string_view(*text_) : std::string_view(); }
  bool empty() const { return text_ == nullptr; }
  auto operator<=>(const Name&) const = default;  // NOLINT(modernize-use-nullptr): the 0 is the compiler's

 private:
  friend class Names;
  explicit Name(const std::string* text) : text_(text) {}
  const std::string* text_ = nullptr;
};

struct TextHash {
  using is_transparent = void;
  size_t operator()(std::string_view text) const { return std::hash<std::string_view>()(text); }
};

class Names {
 public:
  Names() = default;
  Names(Names&&) = default;
  Name operator()(std::string_view text);

 private:
  std::unordered_set<std::string, TextHash, std::equal_to<>> pool_;
};

using ScopeId = int32_t;
inline constexpr ScopeId kNoScope = -1;
inline constexpr ScopeId kRoot = 0;

// A module or a signpost. A module that is called from two places has two scopes with one path.
struct Scope {
  std::string path;
  ScopeId parent = kNoScope;
  int depth = 0;
};

// Parents come before their children.
class Scopes {
 public:
  static constexpr int kDeepest = 128;  // what lies deeper counts as its ancestor
  static constexpr size_t kLongestPath = 4096;

  ScopeId add(ScopeId parent, std::string_view path);
  // As `add`, with the parent's path in front of a name that lacks it.
  ScopeId add_below(ScopeId parent, std::string_view name);
  // As `add`, with a scope for each container on the way, such as a list of layers that is itself never called.
  ScopeId add_with_containers(ScopeId parent, std::string_view path);

  ScopeId common_ancestor(ScopeId a, ScopeId b) const;
  ScopeId ancestor_at(ScopeId scope, int depth) const;
  // The scope's path without its parent's.
  std::string_view short_name(ScopeId scope) const;

  const Scope& operator[](ScopeId scope) const { return all_[scope]; }
  ScopeId size() const { return static_cast<ScopeId>(all_.size()); }

 private:
  std::vector<Scope> all_ = {Scope{}};
  std::map<std::pair<ScopeId, std::string>, ScopeId> index_;
};

// What is lacking to count the FLOPs of a matmul, a convolution or an attention.
enum class UnknownFlops : uint8_t { No, Shapes, Arguments, Formula, Op };
inline constexpr std::array<std::string_view, 5> kUnknownFlopsNames = {"", "shapes", "arguments", "formula", "op"};

struct Event {
  enum class Kind : uint8_t {
    Device,
    Upload,  // a copy to the device on a stream without kernels
    Host,    // listed, but no part of the device's time
    Signpost,
  };
  static constexpr std::array<std::string_view, 4> kKindNames = {"device", "upload", "host", "signpost"};

  Kind kind = Kind::Device;
  bool fallback = false;  // it ran eager in a call that was meant to replay
  UnknownFlops unknown_flops = UnknownFlops::No;
  int32_t id = 0;
  int32_t device = 0;
  int32_t stream = 0;
  ScopeId scope = kNoScope;
  int32_t sharers = -1;  // of a kernel that is fused across modules: an index into Report::sharers
  int32_t mark = -1;     // while a profile is assembled: the engine's mark that it ran under
  uint32_t launch = 0;   // a hash of the kernel's block and registers
  Name name;             // of the op
  Name kernel;
  Name grid;
  Name shapes;
  Name memory;  // where its first input lives
  Name where;
  Name code;  // the file and line of a kernel that torch.compile generated
  double start = 0;
  double duration = 0;
  double gap = 0;    // for which the device was idle before it
  double stall = 0;  // the part of the gap that was spent waiting for an upload
  double flops = 0;
  double bytes = 0;
  double compute_floor = 0;  // its time at the device's full matmul rate; 0 if that is not known
  double memory_floor = 0;   // its time at the device's full bandwidth

  bool on_device() const { return kind == Kind::Device || kind == Kind::Upload; }
};

struct Section {
  std::string name;
  std::vector<Event> events;  // in the order in which they were issued
  int64_t calls = 1;          // that the events cover
  double elapsed = 0;         // of a call without a profiler; 0 if it was not measured
  double profiled = 0;        // of a call under the profiler
  int64_t dropped = 0;        // events that the profiler lost
  int32_t rank = -1;          // of the process in a distributed run
};

// A module that runs eager in the replay section.
struct Fallback {
  std::string module;
  std::string reason;
  std::string where;
};

struct Report {
  std::string title;
  std::string device;
  Names names;
  Scopes scopes;
  std::vector<std::vector<ScopeId>> sharers;
  std::vector<Section> sections;
  std::vector<Fallback> fallbacks;
  std::vector<std::string> warnings;
};

// Places the events of each device one after another, each after its gap.
void lay_end_to_end(Section& section);

}  // namespace respool::report

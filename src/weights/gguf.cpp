#include "weights/gguf.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <simdjson.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <set>

#include "weights/blocks.h"

namespace respool::weights {
namespace {

constexpr uint64_t kMaxGgufHeader = 100'000'000;
constexpr uint64_t kMaxEntries = 1'000'000;
constexpr uint64_t kMaxName = 65'535;
constexpr uint64_t kMaxDimensions = 8;
constexpr int kMaxNesting = 8;
constexpr std::string_view kShapeKey = "comfy.gguf.orig_shape.";

// The types of metadata, and the bytes of each. Those of a string and of an array are the fewest that one takes.
enum ValueType : uint32_t { kU32 = 4, kI32 = 5, kString = 8, kArray = 9, kU64 = 10, kI64 = 11 };
constexpr uint64_t kValueBytes[] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8};

// Walks through the header. No count in it is trusted beyond the bytes that are left.
class HeaderCursor {
 public:
  explicit HeaderCursor(const File& file) : file_(file) {}

  uint64_t position() const { return position_; }
  // What errors are about from now on.
  void enter(std::string subject) { subject_ = std::move(subject); }
  [[noreturn]] void fail(std::string_view cause) const { file_.fail(fmt::format("{}: {}", subject_, cause)); }

  void expect(uint64_t count, uint64_t bytes_of_each) const {
    if (count > (file_.size() - position_) / bytes_of_each) {
      fail(fmt::format("the file is truncated or damaged: it has {} bytes, and its header goes on", file_.size()));
    }
    if (count > (kMaxGgufHeader - position_) / bytes_of_each) {
      fail(fmt::format("the header is over the limit of {} bytes", kMaxGgufHeader));
    }
  }

  void skip(uint64_t count, uint64_t bytes_of_each = 1) {
    expect(count, bytes_of_each);
    position_ += count * bytes_of_each;
  }

  template <typename Number>
  Number number() {
    Number value;
    std::memcpy(&value, take(sizeof(value)).data(), sizeof(value));
    return value;
  }

  template <typename Number>
  uint64_t count(std::string_view what, uint64_t limit) {
    const uint64_t value = number<Number>();
    if (value > limit) fail(fmt::format("it has {} {}, over the limit of {}", value, what, limit));
    return value;
  }

  std::string name() {
    const std::string_view text = take(count<uint64_t>("bytes in a name", kMaxName));
    if (!simdjson::validate_utf8(text) || text.find('\0') != text.npos) fail("a name is not text in UTF-8");
    return std::string(text);
  }

 private:
  std::string_view take(uint64_t bytes) {
    const uint64_t first = position_;
    skip(bytes);
    if (position_ > buffer_start_ + buffer_.size()) {
      buffer_start_ = first;
      buffer_ = file_.text(first, std::min(kMaxName, file_.size() - first));
    }
    return std::string_view(buffer_).substr(first - buffer_start_, bytes);
  }

  const File& file_;
  std::string subject_ = "its header";
  uint64_t position_ = 0;
  uint64_t buffer_start_ = 0;
  std::string buffer_;
};

struct Metadata {
  uint64_t alignment = 32;
  std::string architecture;
  std::map<std::string, std::vector<int64_t>> shapes;  // by tensor, from before ComfyUI-GGUF folded it
};

void check_version(HeaderCursor& cursor) {
  cursor.skip(4);
  const auto version = cursor.number<uint32_t>();
  if (version == 2 << 24 || version == 3 << 24) cursor.fail("it is big-endian GGUF, and only little-endian is read");
  if (version != 2 && version != 3) cursor.fail(fmt::format("it is GGUF {}, and only 2 and 3 are read", version));
}

void skip_values(HeaderCursor& cursor, uint32_t type, uint64_t count, int depth = 0) {
  if (type >= std::size(kValueBytes)) cursor.fail(fmt::format("its type {} is unknown", type));
  if (type != kString && type != kArray) return cursor.skip(count, kValueBytes[type]);
  if (depth > kMaxNesting) cursor.fail(fmt::format("its arrays are nested more than {} deep", kMaxNesting));
  cursor.expect(count, kValueBytes[type]);
  for (uint64_t i = 0; i < count; ++i) {
    const uint32_t inner = type == kArray ? cursor.number<uint32_t>() : 0;  // a string is an array of bytes
    skip_values(cursor, inner, cursor.number<uint64_t>(), depth + 1);
  }
}

std::vector<int64_t> read_sizes(HeaderCursor& cursor, uint32_t type, uint64_t count) {
  if (type != kU32 && type != kI32 && type != kU64 && type != kI64) cursor.fail("it must hold whole numbers");
  std::vector<int64_t> sizes(count);
  for (int64_t& size : sizes) {
    size = kValueBytes[type] == 4 ? cursor.number<int32_t>() : cursor.number<int64_t>();
    if (size < 0) cursor.fail("one of its sizes is negative or too large");
  }
  return sizes;
}

Metadata read_metadata(HeaderCursor& cursor, uint64_t count) {
  Metadata metadata;
  for (uint64_t i = 0; i < count; ++i) {
    cursor.enter(fmt::format("metadata entry {} of {}", i + 1, count));
    const std::string key = cursor.name();
    cursor.enter("metadata " + key);
    const auto type = cursor.number<uint32_t>();
    if (key == "general.alignment") {
      metadata.alignment = type == kU32 ? cursor.number<uint32_t>() : 0;
      if (!std::has_single_bit(metadata.alignment)) cursor.fail("it must be a power of two, in 32 bits");
    } else if (key == "general.architecture" && type == kString) {
      metadata.architecture = cursor.name();
    } else if (key.starts_with(kShapeKey)) {
      if (type != kArray) cursor.fail("it must be an array");
      const auto inner = cursor.number<uint32_t>();
      metadata.shapes[key.substr(kShapeKey.size())] =
          read_sizes(cursor, inner, cursor.count<uint64_t>("dimensions", kMaxDimensions));
    } else {
      skip_values(cursor, type, 1);
    }
  }
  return metadata;
}

void unfold(StoredTensor& tensor, const std::vector<int64_t>& shape) {
  const std::string folded = tensor.layout();
  tensor.file_shape = std::exchange(tensor.shape, shape);
  if (tensor.bytes_needed() == tensor.bytes) return;
  tensor.fail(fmt::format("it is {}, but its {}* is [{}]", folded, kShapeKey, fmt::join(shape, ", ")));
}

// Its offset counts from the end of the header.
StoredTensor read_tensor_entry(HeaderCursor& cursor, const File& file, const Metadata& metadata) {
  StoredTensor tensor{.name = cursor.name(), .file = &file};
  cursor.enter("tensor " + tensor.name);
  tensor.shape = read_sizes(cursor, kU64, cursor.count<uint32_t>("dimensions", kMaxDimensions));
  std::reverse(tensor.shape.begin(), tensor.shape.end());
  const auto type = cursor.number<uint32_t>();
  tensor.type = gguf_type(type);
  if (!tensor.type) tensor.fail(fmt::format("its type {} is unknown", type));
  tensor.bytes = tensor.bytes_needed();
  if (tensor.type->kind == Kind::Blocks && !shape_in_bytes(*tensor.type, tensor.shape)) {
    tensor.fail(fmt::format("the rows of {} do not fill whole blocks of {}", tensor.layout(), tensor.type->block));
  }
  tensor.offset = cursor.count<uint64_t>("as its offset", INT64_MAX);
  if (tensor.offset % metadata.alignment != 0) {
    tensor.fail(fmt::format("its offset {} is not a multiple of {}", tensor.offset, metadata.alignment));
  }
  if (const auto shape = metadata.shapes.find(tensor.name); shape != metadata.shapes.end()) {
    unfold(tensor, shape->second);
  }
  return tensor;
}

// Its converter also permutes the rows of q and k, shifts norms and more, so no renaming would give the model's values.
// T5's it leaves alone.
void refuse_llama_cpp(const StoredTensor& tensor, const std::string& architecture) {
  if (architecture == "t5" || architecture == "t5encoder") return;
  const std::string& name = tensor.name;
  const auto has = [&](std::string_view part) { return name.find(part) != name.npos; };
  const bool is_in_block = name.starts_with("blk.") || name.starts_with("v.blk.");
  if (name != "token_embd.weight" && !(is_in_block && (has(".attn_") || has(".ffn_") || has(".ssm_")))) return;
  tensor.fail(
      "the file is laid out for llama.cpp, which renames tensors and reorders their values. Load it with "
      "from_pretrained(gguf_file=...)");
}

}  // namespace

std::vector<StoredTensor> read_gguf(const File& file) {
  HeaderCursor cursor(file);
  check_version(cursor);
  const uint64_t count = cursor.count<uint64_t>("tensors", kMaxEntries);
  const Metadata metadata = read_metadata(cursor, cursor.count<uint64_t>("metadata entries", kMaxEntries));
  std::vector<StoredTensor> tensors;
  std::set<std::string> names;
  for (uint64_t i = 0; i < count; ++i) {
    cursor.enter(fmt::format("tensor {} of {}", i + 1, count));
    const StoredTensor& tensor = tensors.emplace_back(read_tensor_entry(cursor, file, metadata));
    if (!names.insert(tensor.name).second) tensor.fail("the header lists it twice");
    refuse_llama_cpp(tensor, metadata.architecture);
  }
  const uint64_t start = (cursor.position() + metadata.alignment - 1) / metadata.alignment * metadata.alignment;
  for (StoredTensor& tensor : tensors) tensor.offset += start;
  check_tiling(file, tensors, start, metadata.alignment);
  return tensors;
}

}  // namespace respool::weights

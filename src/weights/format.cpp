#include "weights/format.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <simdjson.h>

#include <algorithm>
#include <bit>
#include <filesystem>
#include <set>
#include <tuple>

#include "weights/error.h"

namespace respool::weights {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors are little-endian, and are read as they lie");

namespace json = simdjson::dom;

constexpr uint64_t kLengthBytes = 8;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

[[noreturn]] void fail(const File& file, std::string_view cause) {
  throw Error(fmt::format("{}: {}", file.path(), cause));
}

std::string read_part(const File& file, uint64_t offset, uint64_t bytes) {
  try {
    return file.read(offset, bytes);
  } catch (const Error& error) {
    fail(file, error.what());
  }
}

// Fails if the file begins like one of those that are taken for a checkpoint.
void refuse_lookalikes(const File& file) {
  constexpr std::string_view kPickle = "a torch.save file. Convert it with safetensors.torch.save_file";
  constexpr std::pair<std::string_view, std::string_view> kLookalikes[] = {
      {"version https://git-lfs", "a Git LFS pointer. Run `git lfs pull`"},
      {"PK\x03\x04", kPickle},
      {"\x80\x02\x8a\x0a", kPickle},
      {"GGUF", "a GGUF file"},
      {"<!DOCTYPE", "a web page. Download the file again"},
      {"<!doctype", "a web page. Download the file again"},
      {"<html", "a web page. Download the file again"}};
  const std::string start = read_part(file, 0, std::min<uint64_t>(file.size(), 32));
  for (const auto& [magic, what] : kLookalikes) {
    if (start.starts_with(magic)) fail(file, fmt::format("expected safetensors, but it is {}", what));
  }
}

uint64_t header_length(const File& file) {
  if (file.size() < kLengthBytes) fail(file, fmt::format("the file is truncated: it has {} bytes", file.size()));
  uint64_t length = 0;
  read_part(file, 0, kLengthBytes).copy(reinterpret_cast<char*>(&length), kLengthBytes);
  if (length <= std::min(kMaxJsonBytes, file.size() - kLengthBytes)) return length;
  refuse_lookalikes(file);
  if (length > kMaxJsonBytes) {
    fail(file, fmt::format("its header has {} bytes, over the limit of {}. Is it a safetensors file?", length,
                           kMaxJsonBytes));
  }
  fail(file, fmt::format("the file is truncated: it has {} bytes, and its header alone has {}", file.size(), length));
}

std::string read_json(const File& file, std::string_view what) {
  if (file.size() > kMaxJsonBytes) {
    fail(file, fmt::format("{} has {} bytes, over the limit of {}", what, file.size(), kMaxJsonBytes));
  }
  std::string text = read_part(file, 0, file.size());
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  return text;
}

json::object parse_object(json::parser& parser, const File& file, std::string_view text, std::string_view what) {
  json::element root;
  if (const simdjson::error_code error = parser.parse(text.data(), text.size()).get(root)) {
    fail(file, fmt::format("{} is not JSON in UTF-8 ({})", what, simdjson::error_message(error)));
  }
  json::object object;
  if (root.get(object)) fail(file, fmt::format("{} is not a JSON object", what));
  return object;
}

std::vector<int64_t> counts_of(const StoredTensor& tensor, json::element entry, std::string_view key) {
  json::array items;
  if (entry[key].get(items)) tensor.fail(fmt::format("it has no list \"{}\"", key));
  std::vector<int64_t> counts;
  for (const json::element item : items) {
    int64_t count = 0;
    if (item.get(count) || count < 0) tensor.fail(fmt::format("\"{}\" must hold whole numbers from 0 to 2^63", key));
    counts.push_back(count);
  }
  return counts;
}

void check_size(const StoredTensor& tensor) {
  const auto layout = [&] { return fmt::format("{} [{}]", tensor.type->name, fmt::join(tensor.shape, ", ")); };
  uint64_t bits = tensor.type->bits;
  for (const int64_t size : tensor.shape) {
    if (__builtin_mul_overflow(bits, size, &bits)) tensor.fail(layout() + " is too large");
  }
  if (bits % 8 != 0) tensor.fail(layout() + " does not fill whole bytes");
  if (bits / 8 != tensor.bytes) {
    tensor.fail(fmt::format("{} takes {} bytes, but its offsets span {}", layout(), bits / 8, tensor.bytes));
  }
}

StoredTensor parse_entry(const File& file, std::string_view name, json::element entry, uint64_t data_start) {
  StoredTensor tensor{.name = std::string(name), .file = &file};
  std::string_view type;
  if (entry["dtype"].get(type)) tensor.fail("it has no string \"dtype\"");
  tensor.type = element_type(type);
  if (!tensor.type) tensor.fail(fmt::format("its dtype \"{}\" is unknown", type));
  tensor.shape = counts_of(tensor, entry, "shape");
  const std::vector<int64_t> span = counts_of(tensor, entry, "data_offsets");
  if (span.size() != 2 || span[0] > span[1]) {
    tensor.fail(fmt::format("its offsets [{}] are not a start and an end", fmt::join(span, ", ")));
  }
  tensor.offset = data_start + span[0];
  tensor.bytes = span[1] - span[0];
  check_size(tensor);
  return tensor;
}

void check_tiling(const File& file, const std::vector<StoredTensor>& tensors, uint64_t data_start) {
  uint64_t end = data_start;
  std::string_view previous;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.offset < end) tensor.fail(fmt::format("its offsets overlap those of {}", previous));
    if (tensor.offset > end)
      tensor.fail(fmt::format("the {} bytes before it belong to no tensor", tensor.offset - end));
    end += tensor.bytes;
    if (end > file.size()) {
      tensor.fail(fmt::format("the file is truncated: it has {} bytes, and the tensor ends at {}", file.size(), end));
    }
    previous = tensor.name;
  }
  if (end == file.size()) return;
  const std::string cause = fmt::format("the last {} bytes of the file belong to no tensor", file.size() - end);
  if (tensors.empty()) fail(file, cause);
  tensors.back().fail(cause);
}

bool stays_below(const std::string& shard) {
  const std::filesystem::path path = std::filesystem::path(shard).lexically_normal();
  return !path.empty() && path.is_relative() && *path.begin() != ".." && shard.find('\0') == std::string::npos;
}

}  // namespace

void StoredTensor::read(uint64_t first, uint64_t count, char* to) const {
  try {
    file->read(offset + first, count, to);
  } catch (const Error& error) {
    fail(error.what());
  }
}

void StoredTensor::fail(std::string_view cause) const {
  throw Error(fmt::format("{}: tensor {}: {}", file->path(), name, cause));
}

std::vector<StoredTensor> read_header(const File& file) {
  const uint64_t length = header_length(file);
  const uint64_t data_start = kLengthBytes + length;
  json::parser parser;
  std::vector<StoredTensor> tensors;
  std::set<std::string_view> names;
  for (const auto [name, entry] : parse_object(parser, file, read_part(file, kLengthBytes, length), "its header")) {
    if (name == "__metadata__") continue;
    tensors.push_back(parse_entry(file, name, entry, data_start));
    if (!names.insert(name).second) tensors.back().fail("the header lists it twice");
  }
  std::stable_sort(tensors.begin(), tensors.end(), [](const StoredTensor& a, const StoredTensor& b) {
    return std::tie(a.offset, a.bytes) < std::tie(b.offset, b.bytes);
  });
  check_tiling(file, tensors, data_start);
  return tensors;
}

std::map<std::string, std::string> read_index(const File& file) {
  refuse_lookalikes(file);
  const std::string text = read_json(file, "the index");
  json::parser parser;
  json::object entries;
  if (parse_object(parser, file, text, "the index")["weight_map"].get(entries)) {
    fail(file, "expected the index of a sharded checkpoint, but it has no object \"weight_map\"");
  }
  std::map<std::string, std::string> shards;
  for (const auto [name, entry] : entries) {
    std::string_view shard;
    if (entry.get(shard) || !stays_below(std::string(shard))) {
      fail(file, fmt::format("tensor {}: its shard must be a file in the index's folder, not {}", name,
                             simdjson::minify(entry)));
    }
    if (shards.emplace(name, shard).first->second != shard) {
      fail(file, fmt::format("tensor {}: the index gives it two shards", name));
    }
  }
  return shards;
}

std::optional<std::string> read_named_weights(const File& config) {
  constexpr std::string_view kKey = "transformers_weights";
  const simdjson::padded_string text(read_json(config, "the config"));
  // A config that names nothing need not be readable. In UTF-16 the key has zeros between its letters.
  std::string letters(text);
  std::erase(letters, '\0');
  if (letters.find(kKey) == std::string::npos) return std::nullopt;
  std::optional<std::string> name;
  try {
    // On demand, since other values may be Infinity or NaN, which Python writes and JSON lacks.
    simdjson::ondemand::parser parser;
    simdjson::ondemand::document document = parser.iterate(text);
    for (simdjson::ondemand::field field : document.get_object()) {
      if (std::string_view(field.unescaped_key()) != kKey) continue;
      name.reset();  // the last one counts, as in Python
      if (!field.value().is_null()) name = std::string_view(field.value().get_string());
    }
  } catch (const simdjson::simdjson_error& error) {
    fail(config, fmt::format("its \"{}\" cannot be read as a string of JSON in UTF-8 ({})", kKey, error.what()));
  }
  if (name &&
      !(stays_below(*name) && (name->ends_with(".safetensors") || name->ends_with(".safetensors.index.json")))) {
    fail(config, fmt::format("its \"{}\" must be a safetensors file or index in its folder, not {}", kKey, *name));
  }
  return name;
}

}  // namespace respool::weights

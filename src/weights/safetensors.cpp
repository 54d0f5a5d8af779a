#include "weights/safetensors.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <simdjson.h>

#include <algorithm>
#include <filesystem>
#include <set>

namespace respool::weights {
namespace {

namespace json = simdjson::dom;

constexpr uint64_t kLengthBytes = 8;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

// Fails if the file begins like one of those that are taken for a checkpoint.
void refuse_lookalikes(const File& file) {
  constexpr std::pair<std::string_view, std::string_view> kLookalikes[] = {
      {"version https://git-lfs", "a Git LFS pointer. Run `git lfs pull`"},
      {"<!DOCTYPE", "a web page. Download the file again"},
      {"<!doctype", "a web page. Download the file again"},
      {"<html", "a web page. Download the file again"}};
  const std::string start = file.text(0, std::min<uint64_t>(file.size(), 32));
  for (const auto& [magic, what] : kLookalikes) {
    if (start.starts_with(magic)) file.fail(fmt::format("expected a checkpoint, but it is {}", what));
  }
}

uint64_t header_length(const File& file) {
  if (file.size() < kLengthBytes) file.fail(fmt::format("the file is truncated: it has {} bytes", file.size()));
  uint64_t length = 0;
  file.text(0, kLengthBytes).copy(reinterpret_cast<char*>(&length), kLengthBytes);
  if (length <= std::min(kMaxJsonBytes, file.size() - kLengthBytes)) return length;
  refuse_lookalikes(file);
  if (length > kMaxJsonBytes) {
    file.fail(
        fmt::format("its header has {} bytes, over the limit of {}. Is it a safetensors, GGUF or torch.save file?",
                    length, kMaxJsonBytes));
  }
  file.fail(fmt::format("the file is truncated: it has {} bytes, and its header alone has {}", file.size(), length));
}

std::string read_json(const File& file, std::string_view what) {
  if (file.size() > kMaxJsonBytes) {
    file.fail(fmt::format("{} has {} bytes, over the limit of {}", what, file.size(), kMaxJsonBytes));
  }
  std::string text = file.text(0, file.size());
  if (text.starts_with(kByteOrderMark)) text.erase(0, kByteOrderMark.size());
  return text;
}

json::object parse_object(json::parser& parser, const File& file, std::string_view text, std::string_view what) {
  json::element root;
  if (const simdjson::error_code error = parser.parse(text.data(), text.size()).get(root)) {
    file.fail(fmt::format("{} is not JSON in UTF-8 ({})", what, simdjson::error_message(error)));
  }
  json::object object;
  if (root.get(object)) file.fail(fmt::format("{} is not a JSON object", what));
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
  if (const uint64_t needed = tensor.bytes_needed(); needed != tensor.bytes) {
    tensor.fail(fmt::format("{} takes {} bytes, but its offsets span {}", tensor.layout(), needed, tensor.bytes));
  }
  return tensor;
}

bool stays_below(const std::string& shard) {
  const std::filesystem::path path = std::filesystem::path(shard).lexically_normal();
  return !path.empty() && path.is_relative() && *path.begin() != ".." && shard.find('\0') == std::string::npos;
}

}  // namespace

std::vector<StoredTensor> read_safetensors(const File& file) {
  const uint64_t length = header_length(file);
  const uint64_t data_start = kLengthBytes + length;
  json::parser parser;
  std::vector<StoredTensor> tensors;
  std::set<std::string_view> names;
  for (const auto [name, entry] : parse_object(parser, file, file.text(kLengthBytes, length), "its header")) {
    if (name == "__metadata__") continue;
    tensors.push_back(parse_entry(file, name, entry, data_start));
    if (!names.insert(name).second) tensors.back().fail("the header lists it twice");
  }
  check_tiling(file, tensors, data_start);
  return tensors;
}

std::map<std::string, std::string> read_index(const File& file) {
  refuse_lookalikes(file);
  const std::string text = read_json(file, "the index");
  json::parser parser;
  json::object entries;
  if (parse_object(parser, file, text, "the index")["weight_map"].get(entries)) {
    file.fail("expected the index of a sharded checkpoint, but it has no object \"weight_map\"");
  }
  std::map<std::string, std::string> shards;
  for (const auto [name, entry] : entries) {
    std::string_view shard;
    if (entry.get(shard) || !stays_below(std::string(shard))) {
      file.fail(fmt::format("tensor {}: its shard must be a file in the index's folder, not {}", name,
                            simdjson::minify(entry)));
    }
    if (shards.emplace(name, shard).first->second != shard) {
      file.fail(fmt::format("tensor {}: the index gives it two shards", name));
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
    config.fail(fmt::format("its \"{}\" cannot be read as a string of JSON in UTF-8 ({})", kKey, error.what()));
  }
  if (name &&
      !(stays_below(*name) && (name->ends_with(".safetensors") || name->ends_with(".safetensors.index.json")))) {
    config.fail(fmt::format("its \"{}\" must be a safetensors file or index in its folder, not {}", kKey, *name));
  }
  return name;
}

}  // namespace respool::weights

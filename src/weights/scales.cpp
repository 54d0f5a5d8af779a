#include "weights/scales.h"

#include <fmt/format.h>
#include <simdjson.h>

#include <algorithm>
#include <bit>

namespace respool::weights {
namespace {

constexpr std::string_view kComfyFormat = "comfy_quant";

std::string_view leaf_of(std::string_view name) { return name.substr(module_of(name).size()); }

bool is_companion(std::string_view leaf) {
  return leaf.find("scale") != leaf.npos || leaf.find("zero_point") != leaf.npos || leaf == kComfyFormat;
}

bool is_fp8(const ElementType& type) { return type.name.starts_with("F8_E4") || type.name.starts_with("F8_E5"); }

bool is_wide_float(const ElementType& type) { return type.kind == Kind::Float && type.bits > 8; }

bool is_single(const StoredTensor& tensor) {
  return std::all_of(tensor.shape.begin(), tensor.shape.end(), [](int64_t size) { return size == 1; });
}

// The lengths of a block that would cut an axis into so many.
struct Lengths {
  int64_t least = 1;
  int64_t most = INT64_MAX;

  Lengths() = default;
  Lengths(int64_t size, int64_t count)
      : least((size - 1) / count + 1), most(count == 1 ? INT64_MAX : (size - 1) / (count - 1)) {}
  bool has(int64_t length) const { return least <= length && length <= most; }
};

// What a checkpoint's other scales tell about one whose shape can be read in two ways.
struct Habits {
  bool has_row_vectors = false;
  bool has_other_vectors = false;
  std::map<size_t, Lengths> lengths;  // by axis, counted from the last

  void learn(const StoredTensor& weight, const StoredTensor& scale) {
    if (is_single(scale) || weight.bytes == 0 || scale.bytes == 0 || weight.shape.empty()) return;
    if (scale.shape.size() == 1) {
      has_row_vectors |= fits_only_rows(weight, scale);
      has_other_vectors |= scale.shape[0] != weight.shape[0];
    }
    if (scale.shape.size() != weight.shape.size()) return;
    for (size_t axis = 0; axis < scale.shape.size(); ++axis) {
      const Lengths own(weight.shape[axis], scale.shape[axis]);
      Lengths& all = lengths[scale.shape.size() - axis];
      all.least = std::max(all.least, own.least);
      all.most = std::min(all.most, own.most);
    }
  }

  static bool fits_only_rows(const StoredTensor& weight, const StoredTensor& scale) {
    return scale.shape[0] == weight.shape[0] &&
           std::count(weight.shape.begin(), weight.shape.end(), scale.shape[0]) == 1;
  }
};

// A power of two, of which at most one fits. The last block may be short, so equal blocks of another length might fit
// too. 0 if it is in doubt.
int64_t block_length(int64_t size, int64_t count, const Lengths& elsewhere) {
  if (count == 1) return size;
  const Lengths own(size, count);
  const auto length = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(own.least)));
  const bool has_rival = size % count == 0 && size / count != length;
  const bool is_settled = elsewhere.has(length) && !elsewhere.has(size / count);
  return own.has(length) && (!has_rival || is_settled) ? length : 0;
}

void find_blocks(const StoredTensor& weight, Scale& scale, const Habits& habits) {
  const StoredTensor& factors = scale.tensor;
  const size_t rank = weight.shape.size();
  if (!is_wide_float(*factors.type) || factors.type->bits > 32) {
    scale.refusal = fmt::format("is {}, and only F32, F16 and BF16 are applied", factors.type->name);
    return;
  }
  if (is_single(factors) || weight.bytes == 0) return;
  if (factors.shape.size() == 1 && rank > 1 && factors.shape[0] == weight.shape[0]) {
    scale.blocks = weight.shape;
    scale.blocks[0] = Habits::fits_only_rows(weight, factors) || (habits.has_row_vectors && !habits.has_other_vectors);
  } else if (factors.shape.size() == rank && factors.bytes > 0) {
    for (size_t axis = 0; axis < rank; ++axis) {
      scale.blocks.push_back(block_length(weight.shape[axis], factors.shape[axis], habits.lengths.at(rank - axis)));
    }
  }
  if (scale.blocks.empty() || std::count(scale.blocks.begin(), scale.blocks.end(), 0) > 0) {
    scale.refusal = fmt::format("is {}, which does not tell which values of {} each factor is for", factors.layout(),
                                weight.layout());
  }
}

// ComfyUI names a layer's format in JSON. Others than plain FP8 lay the values or the scales out in their own ways.
void check_comfy_format(const StoredTensor& note) {
  constexpr uint64_t kLongest = 4096;
  std::string text(std::min(note.bytes, kLongest), '\0');
  note.read(0, text.size(), text.data());
  simdjson::dom::parser parser;
  simdjson::dom::object settings;
  std::string_view format;
  if (parser.parse(text).get(settings) || settings["format"].get(format)) note.fail("it names no format in JSON");
  if (format != "float8_e4m3fn" && format != "float8_e5m2") {
    note.fail(fmt::format("its format {} is not plain FP8, and is not unpacked", format));
  }
  for (const auto [key, value] : settings) {
    if (key == "format" || key == "full_precision_matrix_mult" || key == "orig_dtype") continue;
    note.fail(fmt::format("its setting {} is unknown, and might change what the weight means", key));
  }
}

}  // namespace

void link_companions(std::span<StoredTensor> tensors) {
  std::map<std::string_view, std::shared_ptr<Companions>> by_module;
  std::map<std::string_view, const StoredTensor*> by_name;
  for (const StoredTensor& tensor : tensors) {
    if (!is_companion(leaf_of(tensor.name))) continue;
    std::shared_ptr<Companions>& companions = by_module[module_of(tensor.name)];
    if (!companions) companions = std::make_shared<Companions>();
    companions->tensors.push_back(tensor);
    by_name.emplace(tensor.name, &tensor);
  }
  Habits habits;
  std::vector<std::pair<const StoredTensor*, Scale*>> pairs;
  for (const StoredTensor& weight : tensors) {
    if (!is_fp8(*weight.type)) continue;
    const std::string_view module = module_of(weight.name);
    for (const std::string& name : {weight.name + "_scale", weight.name + "_scale_inv",
                                    fmt::format("{}scale_{}", module, leaf_of(weight.name))}) {
      const auto found = by_name.find(name);
      if (found == by_name.end()) continue;
      // A second scale stays a companion that nothing explains.
      const auto [entry, is_first] = by_module.at(module)->scales.emplace(weight.name, Scale{*found->second});
      if (!is_first) continue;
      habits.learn(weight, *found->second);
      pairs.emplace_back(&weight, &entry->second);
    }
  }
  for (const auto& [weight, scale] : pairs) find_blocks(*weight, *scale, habits);
  for (StoredTensor& tensor : tensors) {
    const auto found = by_module.find(module_of(tensor.name));
    const bool is_narrow = tensor.type->bits <= 8 || tensor.type->kind == Kind::Blocks;
    if (is_narrow && found != by_module.end()) tensor.companions = found->second;
  }
}

const Scale* scale_for(const StoredTensor& tensor, const ElementType& wanted, const Names& taken) {
  if (!tensor.companions) return nullptr;
  const auto& [companions, scales] = *tensor.companions;
  const auto own = scales.find(tensor.name_in_file());
  const Scale* scale = own == scales.end() || taken.contains(own->second.tensor.name) ? nullptr : &own->second;
  const auto lacking = [&](const StoredTensor& companion) {
    tensor.fail(fmt::format("it is quantised, and the model has no place for its {}", companion.name));
  };
  if (scale && !is_wide_float(wanted)) lacking(scale->tensor);
  if (scale && !scale->refusal.empty()) tensor.fail(fmt::format("its {} {}", scale->tensor.name, scale->refusal));

  std::set<std::string_view> explained;
  for (const auto& [weight, each] : scales) explained.insert(each.tensor.name);
  for (const StoredTensor& companion : companions) {
    const std::string_view leaf = leaf_of(companion.name);
    if (scale && leaf == kComfyFormat) check_comfy_format(companion);
    if (taken.contains(companion.name) || explained.contains(companion.name)) continue;
    if (leaf == kComfyFormat || leaf == "scaled_fp8") continue;
    // A model that computes in 8 bits needs the scale of its input too.
    if (!describes_scaling(companion) || scales.empty() || !is_wide_float(wanted)) lacking(companion);
  }
  return scale;
}

bool describes_scaling(const StoredTensor& tensor) {
  const std::string_view leaf = leaf_of(tensor.name_in_file());
  return leaf == "scaled_fp8" || leaf == "scale_input" || leaf == "input_scale" || leaf == kComfyFormat;
}

void apply_scale(const StoredTensor& weight, const Scale& scale, std::span<const float> factors, int64_t first,
                 std::span<float> values) {
  if (scale.blocks.empty()) {
    for (float& value : values) value *= factors[0];
    return;
  }
  const std::vector<int64_t>& counts = scale.tensor.shape;
  while (!values.empty()) {
    // The factor of element `first`, and how far that reaches along the last axis.
    int64_t index = 0;
    auto reach = static_cast<int64_t>(values.size());
    int64_t rest = first;
    int64_t stride = 1;
    for (size_t axis = weight.shape.size(); axis-- > 0; rest /= weight.shape[axis]) {
      const int64_t own = rest % weight.shape[axis];
      const int64_t at = own + (weight.cut && weight.cut->axis == axis ? weight.cut->start : 0);
      const int64_t block = scale.blocks[axis];
      if (axis + 1 == weight.shape.size()) reach = std::min({reach, weight.shape[axis] - own, block - at % block});
      index += at / block * stride;
      stride *= axis < counts.size() ? counts[axis] : 1;
    }
    for (float& value : values.first(reach)) value *= factors[index];
    values = values.subspan(reach);
    first += reach;
  }
}

}  // namespace respool::weights

#include "report/analysis/tenstorrent_cost.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "report/io/text.h"

namespace respool::report {
namespace {

// Tenstorrent's published peaks.
struct Chip {
  double cores;
  double dram_cores;            // that a matmul sharded over DRAM computes on
  double bandwidth;             // bytes a microsecond
  std::array<double, 4> rates;  // FLOPs a microsecond and core: LoFi, HiFi2, HiFi3, HiFi4
};
constexpr double kBlackholeRate = 4096 * 1350.0;
constexpr Chip kWormhole{64, 12, 288e3, {262e6 / 72, 148e6 / 72, 74e6 * 4 / 3 / 72, 74e6 / 72}};
constexpr Chip kBlackhole{130, 8, 512e3, {kBlackholeRate, kBlackholeRate / 2, kBlackholeRate / 3, kBlackholeRate / 4}};

const Chip* chip_named(std::string_view architecture) {
  const std::string name = lowered(architecture);
  if (name.empty() || name.starts_with("wormhole")) return &kWormhole;
  return name == "blackhole" ? &kBlackhole : nullptr;
}

double rate_of(const Chip& chip, std::string_view fidelity) {
  constexpr std::array<std::string_view, 4> kFidelities = {"lofi", "hifi2", "hifi3", "hifi4"};
  const auto found = std::find(kFidelities.begin(), kFidelities.end(), lowered(fidelity));
  return found == kFidelities.end() ? 0 : chip.rates[found - kFidelities.begin()];
}

// NaN if its type is not known.
double dram_bytes(const TenstorrentTensor& tensor) {
  if (!has_any(lowered(tensor.memory), {"dram"})) return 0;
  const size_t digits = tensor.type.find_first_of("123456789");
  const double bits = digits == std::string_view::npos ? NAN : leading_number(tensor.type.substr(digits));
  return tensor.sizes[0] * tensor.sizes[1] * tensor.sizes[2] * tensor.sizes[3] * bits / 8;
}

// From "window_hw=(3;3)".
double window_area(std::string_view attributes) {
  constexpr std::string_view kKey = "window_hw=(";
  const size_t at = attributes.find(kKey);
  if (at == std::string_view::npos) return 0;
  const std::string_view sizes = attributes.substr(at + kKey.size());
  return leading_number(sizes) * leading_number(trimmed(sizes.substr(sizes.find_first_of(";,") + 1)));
}

}  // namespace

double leading_number(std::string_view text) {
  uint32_t value = 0;
  std::from_chars(text.data(), text.data() + text.size(), value);
  return value;
}

std::string describe_chip(std::string_view architecture) {
  if (architecture.empty()) return "Tenstorrent; the file names no chip, so utilisation is of Wormhole's peaks";
  return "Tenstorrent " + lowered(architecture) + (chip_named(architecture) ? "" : ", whose peaks are not known");
}

void add_cost(const TenstorrentOp& op, Event& event) {
  constexpr double kMaxWork = 1e24;
  const std::string name = lowered(op.name);
  const Chip* chip = chip_named(op.architecture);
  const auto& a = op.inputs[0].sizes;
  const auto& b = op.inputs[1].sizes;
  double cores = op.cores;
  if (has_any(name, {"matmul"}) && !has_any(name, {"sparse"})) {
    const double columns = has_any(op.attributes, {"'transpose_b': 'true'"}) ? op.output.sizes[3] : b[3];
    event.flops = 2 * std::max(a[0], b[0]) * std::max(a[1], b[1]) * a[2] * a[3] * columns;
    event.bytes = dram_bytes(op.inputs[0]) + dram_bytes(op.inputs[1]) + dram_bytes(op.output);
    if (chip && has_any(op.attributes, {"DRAMShardedProgramConfig"})) cores = chip->dram_cores;
  } else if (has_any(name, {"conv2d", "optimizedconv"})) {
    event.flops = 2 * op.output.sizes[2] * a[3] * window_area(op.attributes) * b[3];
    if (chip) cores = op.available_cores > 0 ? op.available_cores : chip->cores;
  }
  if (event.flops == 0 && has_any(name, {"matmul", "conv2d", "conv3d", "optimizedconv"})) {
    event.unknown_flops = has_any(name, {"sparse", "conv3d"}) ? UnknownFlops::Formula : UnknownFlops::Shapes;
  }
  if (std::isnan(event.bytes)) event.bytes = 0;
  if (event.flops > kMaxWork || event.bytes > kMaxWork) event.flops = event.bytes = 0;
  if (!chip) return;
  const double rate = rate_of(*chip, op.fidelity) * cores;
  event.compute_floor = rate >= 1 ? event.flops / rate : 0;
  event.memory_floor = event.bytes / chip->bandwidth;
}

}  // namespace respool::report

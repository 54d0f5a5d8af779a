#include "weights/names.h"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "weights/error.h"
#include "weights/listing.h"

namespace respool::weights {
namespace {

// Left in names by torch.compile and DistributedDataParallel.
constexpr std::string_view kWrappers[] = {"_orig_mod.", "module."};

// The last parts of names: today's, and as older checkpoints have them.
constexpr std::pair<std::string_view, std::string_view> kOlderEndings[] = {
    {"LayerNorm.weight", "LayerNorm.gamma"},
    {"LayerNorm.bias", "LayerNorm.beta"},
    {"parametrizations.weight.original0", "weight_g"},
    {"parametrizations.weight.original1", "weight_v"},
    {"to_q.weight", "query.weight"},  // the attention of diffusers' first VAEs and UNets
    {"to_q.bias", "query.bias"},
    {"to_k.weight", "key.weight"},
    {"to_k.bias", "key.bias"},
    {"to_v.weight", "value.weight"},
    {"to_v.bias", "value.bias"},
    {"to_out.0.weight", "proj_attn.weight"},
    {"to_out.0.bias", "proj_attn.bias"},
};

std::string_view without(std::string_view name, std::string_view prefix) {
  return name.starts_with(prefix) ? name.substr(prefix.size()) : name;
}

std::string_view unwrapped(std::string_view name) {
  for (size_t before = 0; before != name.size();) {
    before = name.size();
    for (const std::string_view wrapper : kWrappers) name = without(name, wrapper);
  }
  return name;
}

std::string modernised(std::string_view name) {
  for (const auto& [today, older] : kOlderEndings) {
    if (!name.ends_with(older)) continue;
    const std::string_view start = name.substr(0, name.size() - older.size());
    if (start.empty() || start.ends_with('.')) return std::string(start).append(today);
  }
  return std::string(name);
}

}  // namespace

std::vector<const StoredTensor*> match_names(std::span<const std::string> wanted, std::span<const StoredTensor> stored,
                                             const Naming& naming) {
  std::vector<const StoredTensor*> matches(wanted.size());
  std::vector<bool> taken(stored.size());

  // Pairs the names still free that `spell` makes equal. Where that leaves a choice, it pairs none.
  const auto pair_by = [&](auto spell) {
    struct Candidates {
      std::vector<size_t> wanted, stored;
    };
    std::unordered_map<std::string, Candidates> by_spelling;
    for (size_t w = 0; w < wanted.size(); ++w) {
      if (!matches[w]) by_spelling[spell(wanted[w])].wanted.push_back(w);
    }
    for (size_t s = 0; s < stored.size(); ++s) {
      const auto renamed = naming.renamed.find(stored[s].name);
      const std::string& name = renamed == naming.renamed.end() ? stored[s].name : renamed->second;
      if (!taken[s]) by_spelling[spell(name)].stored.push_back(s);
    }
    for (const auto& [spelling, candidates] : by_spelling) {
      if (candidates.wanted.size() != 1 || candidates.stored.size() != 1) continue;
      matches[candidates.wanted[0]] = &stored[candidates.stored[0]];
      taken[candidates.stored[0]] = true;
    }
  };
  pair_by([](std::string_view name) { return std::string(name); });
  pair_by([](std::string_view name) { return modernised(unwrapped(name)); });
  if (!naming.base_model.empty()) {
    const std::string prefix = naming.base_model + ".";
    pair_by([&](std::string_view name) { return modernised(without(unwrapped(name), prefix)); });
  }
  return matches;
}

std::string find_prefix(std::span<const std::string> wanted, const Checkpoint& checkpoint, const Naming& naming) {
  const std::vector<const StoredTensor*> matches = match_names(wanted, checkpoint.tensors(), naming);
  if (std::any_of(matches.begin(), matches.end(), std::identity())) return "";
  std::unordered_set<std::string> names;
  size_t longest = 0;
  for (const std::string& name : wanted) longest = std::max(longest, names.insert(modernised(name)).first->size());
  std::map<std::string, size_t> counts;  // by prefix
  for (const StoredTensor& tensor : checkpoint.tensors()) {
    const std::string name = modernised(tensor.name);
    const size_t earliest = name.size() - std::min(name.size(), longest + 1);
    for (size_t dot = name.find('.', earliest); dot != name.npos; dot = name.find('.', dot + 1)) {
      if (names.contains(name.substr(dot + 1))) ++counts[name.substr(0, dot + 1)];
    }
  }
  std::vector<std::string> prefixes;
  for (const auto& [prefix, count] : counts) {
    if (2 * count > names.size()) prefixes.push_back(prefix);
  }
  if (prefixes.size() < 2) return prefixes.empty() ? "" : prefixes[0];
  for (std::string& prefix : prefixes) prefix = fmt::format("\"{}\"", prefix);
  throw Error(fmt::format("{}: it has the model's names below several prefixes: {}. Choose one with `rename`",
                          checkpoint.path(), listing(prefixes)));
}

}  // namespace respool::weights

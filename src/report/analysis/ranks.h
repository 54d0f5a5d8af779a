#pragma once

#include "report/model/summary.h"

// The reports of the ranks of one distributed run, side by side.
namespace respool::report {

struct RankTime {
  int32_t rank;
  double time;
};

struct RankRow {
  std::string_view path;
  RankTime slowest;
  RankTime fastest;  // a rank that lacks the module does not count
};

// The sections of one name, such as "replay", from all ranks.
struct RankComparison {
  std::string name;
  const Summary* slowest;     // in all
  std::vector<RankRow> rows;  // in the order of the module tree
};

// "rank 3:replay".
std::string ranked_name(const Section& section);

// Empty unless every section has such a name.
std::vector<RankComparison> compare_ranks(const Scopes& scopes, const std::vector<Summary>& summaries);

}  // namespace respool::report

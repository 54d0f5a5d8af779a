#pragma once

#include "report/model/trace.h"

// How much of a Tenstorrent chip's peak a matmul or a convolution uses.
namespace respool::report {

struct TenstorrentTensor {
  std::array<double, 4> sizes{};  // with padding
  std::string_view type;
  std::string_view memory;
};

struct TenstorrentOp {
  std::string_view name;
  std::string_view architecture;  // older files do not say
  std::string_view attributes;
  std::string_view fidelity;
  double cores = 0;
  double available_cores = 0;
  std::array<TenstorrentTensor, 2> inputs;
  TenstorrentTensor output;
};

// Sets the event's FLOPs, its bytes of DRAM and their floors. Other ops have none.
void add_cost(const TenstorrentOp& op, Event& event);

std::string describe_chip(std::string_view architecture);

// 32 for "32[2]", and 0 for a text that does not start with a digit.
double leading_number(std::string_view text);

}  // namespace respool::report

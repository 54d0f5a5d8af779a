#pragma once

#include <optional>
#include <string>

#include "tape/tape.h"

// What trials and timings have found, for this process and on disk for the next. An entry holds for one build of
// respool and of torch, on one kind of device. Any thread may use these.
namespace respool {

// Under `Effort::ReadyOnly` it does not look on the disk.
std::optional<int> find_verdict(Device device, const std::string& question);

// A failure, which may come from a lack of memory, is below 0 and lasts only for this process.
void keep_verdict(Device device, const std::string& question, int verdict);

// An op's name and arguments in full. Each tensor whose last dimensions hold `row` elements is given by those alone.
std::string question_about(const Op& op, int64_t row = 0);

}  // namespace respool

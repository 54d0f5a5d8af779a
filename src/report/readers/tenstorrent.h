#pragma once

#include "report/io/input_file.h"
#include "report/model/trace.h"

// Tenstorrent's ops_perf_results CSV files.
namespace respool::report {

// Appends a file's rows. Its devices are numbered after those that the section has. Unless `in_file_order`, rows are
// put in the order of their host timestamps, if the file holds no replays.
void read_tenstorrent(InputFile& source, bool in_file_order, Report& report, Section& section);

// Makes one event of those that the devices ran side by side: the longest, or the mean for a collective.
void merge_devices(Section& section);

}  // namespace respool::report

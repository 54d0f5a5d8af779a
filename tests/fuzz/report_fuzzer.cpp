// Any bytes are either refused with an Error that names the file, or give a report that every writer takes and whose
// JSON is valid. The contents choose the reader, and the seeds have a file for each.

#include <simdjson.h>

#include <cstdlib>
#include <fstream>

#include "core/support/scratch_folder.h"
#include "report/analysis/diff.h"
#include "report/compile/log.h"
#include "report/compile/records.h"
#include "report/compile/writers.h"
#include "report/io/error.h"
#include "report/readers/load.h"
#include "report/writers/writers.h"

namespace respool::report {
namespace {

void require(bool holds) {
  if (!holds) std::abort();
}

void check(const Report& report) {
  simdjson::dom::parser parser;
  for (const std::string& json : {write_json(report), write_perfetto(report)}) {
    const simdjson::error_code error = parser.parse(json).error();
    require(!error || error == simdjson::UTF8_ERROR);  // the binding mends those
  }
  require(!write_text(report, {.signposts = true}, false).empty() && !write_csv(report, {}).empty());
  require(!write_html(report).empty() && !compare(report, report, 0, 0).text.empty());
}

void check(const Compiles& compiles) {
  simdjson::dom::parser parser;
  const simdjson::error_code error = parser.parse(compiles_as_json(compiles)).error();
  require(!error || error == simdjson::UTF8_ERROR);
  require(compiles_as_timeline(compiles).empty() == compiles.events.empty());
  require(!compiles_as_text(compiles, false).empty() && !compiles_as_html(compiles, true).empty());
}

}  // namespace
}  // namespace respool::report

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace respool;
  static const testing::ScratchFolder folder;
  const std::string path = folder.path / "input";
  std::filesystem::remove(path);
  std::ofstream(path, std::ios::binary).write(reinterpret_cast<const char*>(data), static_cast<std::streamsize>(size));
  try {
    report::InputFile source(path);
    if (report::starts_as_compile_log(source)) {
      report::check(report::read_compile_logs({path}));
    } else {
      report::check(report::load({path}, {}));
    }
  } catch (const report::Error& error) {
    report::require(std::string_view(error.what()).starts_with(path));
  }
  return 0;
}

#pragma once

#include <respool/export.h>

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

namespace respool {

// What `respool report` shows: respool's own reports, torch.profiler's traces, and Tenstorrent's CSV files.
class RESPOOL_API Report {
 public:
  // Times are in microseconds, for one call.
  struct Module {
    std::string path;
    double device_us;
    double self_us;
    double device_ops;
  };

  struct Section {
    std::string name;
    double device_ops;
    double device_us;
    double gap_us;
    double unattributed_us;
    std::vector<Module> modules;  // in the order of the tree
  };

  enum class Format : unsigned char { Text, Markdown, Json, Csv, Html, Perfetto };

  // Plain or gzipped. A file that is cut or foreign throws a std::runtime_error with its name and line.
  explicit Report(const std::vector<std::filesystem::path>& files, const std::string& start_signpost = "",
                  const std::string& end_signpost = "");

  std::vector<Section> sections() const;
  std::string render(Format format) const;

 private:
  struct Contents;
  std::shared_ptr<const Contents> contents_;
};

}  // namespace respool

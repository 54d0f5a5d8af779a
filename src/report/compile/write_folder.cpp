#include <fmt/format.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>

#include "report/compile/writers.h"
#include "report/io/error.h"

namespace respool::report {
namespace {

void write_new_file(const std::filesystem::path& path, std::string_view text) {
  std::error_code ignored;  // opening the file tells the cause
  std::filesystem::create_directories(path.parent_path(), ignored);
  std::FILE* file = std::fopen(path.c_str(), "wxe");
  const bool is_written = file && std::fwrite(text.data(), 1, text.size(), file) == text.size();
  if ((file && std::fclose(file) != 0) || !is_written) {
    throw Error(fmt::format("{}: cannot be written: {}", path.string(), std::strerror(errno)));
  }
}

}  // namespace

std::string write_compiles(const Compiles& compiles, const std::string& folder) {
  std::string written;
  const auto write = [&](const std::string& name, std::string_view text) {
    write_new_file(std::filesystem::path(folder) / name, text);
    written += name + '\n';
  };
  for (const CompileFile& file : compiles.files) write(file.path, file.text);
  write("compile.json", compiles_as_json(compiles));
  write("timeline.jsonl", compiles_as_timeline(compiles));
  write("index.html", compiles_as_html(compiles, true));
  return written;
}

}  // namespace respool::report

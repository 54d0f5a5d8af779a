#pragma once

#include <filesystem>

namespace respool::weights {

// The file or index that holds a folder's weights. Throws rather than choose among several.
std::filesystem::path find_checkpoint(const std::filesystem::path& folder);

}  // namespace respool::weights

#pragma once

namespace respool {

// While any weight is under a budget, every op of the process is observed, and gets such weights on their device.
// Going by the storage, and below any subclass, it needs no mark on a tensor and so misses no alias.
void count_watched_weights(int change);

}  // namespace respool

#pragma once

namespace respool {

// CUDA fails a synchronisation of the whole device while any thread captures a graph. From now on
// torch.cuda.synchronize waits for the end of respool's captures.
void keep_synchronization_out_of_captures();

}  // namespace respool

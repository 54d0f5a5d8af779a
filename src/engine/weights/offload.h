#pragma once

#include <ATen/core/Tensor.h>

#include <map>

#include "engine/weights/device_budget.h"

// Puts a model's tensors under a budget, and takes them out again. Each stays the same object, with its layout.
namespace respool {

struct ModelTensors {
  std::vector<at::Tensor> weights;
  std::vector<at::Tensor> followers;  // they move only with a weight whose storage they view
  // For storages that have no values yet: where in a checkpoint those are.
  std::map<const c10::StorageImpl*, std::shared_ptr<const weights::StoredTensor>> stored;
};

// The smallest budget for these tensors. Nothing is changed, and meta tensors will do.
stream::Minimum minimum_for(const ModelTensors& tensors, DeviceBudget& device_budget);

// Offloads the tensors. Afterwards all are on the budget's device. The smallest are there for good, as ordinary
// tensors, and so are those in memory of a GPU that another library or process has too.
void put_under_budget(const ModelTensors& tensors, const std::shared_ptr<DeviceBudget>& device_budget);

// Ends the offload. Afterwards all are ordinary tensors on this device.
void take_out_of_budget(const ModelTensors& tensors, c10::Device device);

// Makes a storage an ordinary one on its device, if it is paged. On the CPU that is where its host copy lies.
void take_out_of_budget(c10::StorageImpl& storage);
// As `take_out_of_budget`, for memory that is handed to others. The storage is not taken for a new weight afterwards.
void take_out_for_good(c10::StorageImpl& storage);

}  // namespace respool

#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Storage.h>
#include <c10/core/UndefinedTensorImpl.h>

#include <vector>

#include "engine/aten/fallback_reason.h"
#include "tape/tape.h"

namespace respool {

// The bytes of one storage that a call's arguments cover.
struct Input {
  c10::Storage storage;
  int64_t base = 0;
  int64_t bytes = 0;
  int32_t alignment = 1;   // that the guards check
  bool in_object = false;  // it belongs to an object such as a cache, and so is likely to come again

  char* address() const { return static_cast<char*>(storage.data_ptr().get()) + base; }
};

// What stands behind a buffer that exists before the call.
struct ExternalBuffer {
  c10::weak_intrusive_ptr<c10::StorageImpl> state{c10::intrusive_ptr<c10::StorageImpl>()};  // never kept alive
  char* address = nullptr;                                                                  // of the state
  c10::Storage constant;
  Site first_use;
};

// A cast of a weight that the call took from autocast's cache, or left there.
struct CachedCast {
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> weight;
  c10::ScalarType type;
  View result;
};

struct Recording {
  Tape tape;
  std::vector<ExternalBuffer> sources;  // by buffer
  std::vector<View> outputs;
  std::vector<at::Generator> generators;        // all that the call draws from
  std::vector<at::Generator> given_generators;  // those of them that were passed to an op
  std::vector<CachedCast> casts;
};

// Where the ops of two recordings of one call part, or nothing if they agree.
std::optional<Site> difference(const Recording& a, const Recording& b);

}  // namespace respool

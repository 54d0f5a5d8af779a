#include "frontend/region/call_changes.h"

#include <algorithm>

namespace respool {

void CallChanges::note(const CallKey& key) {
  std::vector<CallKey::Part> parts = key.parts();
  if (!parts_.empty()) cause_ = compare(key, parts);
  parts_ = std::move(parts);
  signature_ = key.signature();
}

FallbackReason CallChanges::compare(const CallKey& key, const std::vector<CallKey::Part>& parts) const {
  const auto of_arguments = [](std::string reason, const char* advice) {
    return FallbackReason{std::move(reason), Advice::for_arguments(advice), {}};
  };
  if (!std::ranges::equal(parts, parts_, {}, &CallKey::Part::name, &CallKey::Part::name)) {
    return of_arguments("it keeps being given other arguments", "Pass the same ones, in the same order.");
  }
  const auto other = std::ranges::mismatch(parts, parts_, {}, &CallKey::Part::signature, &CallKey::Part::signature).in1;
  if (other == parts.begin()) {
    return {"torch's modes or settings keep changing between calls", Advice::for_program("Keep to a few."), {}};
  }
  if (other != parts.end()) {
    return of_arguments(other->name + " keeps changing, and not only in sizes or numbers",
                        other->has_generator ? "Pass one generator, and seed it again with manual_seed."
                                             : "Keep to a few values of it, or pass what changes in a tensor.");
  }
  if (key.signature() != signature_) return of_arguments("its sizes or numbers keep changing", kKeepToFewSizes);
  // A new argument that counts by its identity can have the address of the last one.
  return of_arguments("an object that it uses, such as a weight or a generator, is replaced between calls",
                      "Keep the same one: update a tensor in place, and seed a generator again with manual_seed.");
}

}  // namespace respool

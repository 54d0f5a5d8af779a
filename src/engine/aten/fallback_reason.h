#pragma once

#include <string>
#include <string_view>

#include "tape/tape.h"

namespace respool {

// What a person can do about a fallback, in sentences. `explain` gives those that its reader is in a position to
// follow.
struct Advice {
  Advice(const char* on_code = "", const char* on_arguments = "", const char* on_program = "")
      : code(on_code), arguments(on_arguments), program(on_program) {}

  static Advice for_arguments(const char* text) { return {"", text, ""}; }
  static Advice for_program(const char* text) { return {"", "", text}; }

  std::string_view code;       // takes an edit of the line with the cause, which may be a library's
  std::string_view arguments;  // is for whoever calls the region, which for a submodule is its parent
  std::string_view program;    // can be followed from outside the model
};

// Why a call cannot replay, in words for the user.
struct FallbackReason {
  std::string reason;  // completes "... runs eager: "
  Advice advice;
  Site site;
  bool inherited = false;  // it holds for the parts of the model too, so they need not try
};

inline constexpr const char* kGradientsAreOn = "gradients are on";

}  // namespace respool

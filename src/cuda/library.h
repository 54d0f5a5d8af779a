#pragma once

#include <stdexcept>
#include <string>

namespace respool::cuda {

class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A shared library that is opened at run time, so that one build serves machines with and without CUDA.
class Library {
 public:
  // Prefers a copy that the process has loaded whose file name starts with `prefix`, then tries `fallback`.
  Library(const std::string& prefix, const std::string& fallback);

  template <typename Function>
  void bind(Function*& function, const char* name) const {
    function = reinterpret_cast<Function*>(symbol(name));
  }

 private:
  void* symbol(const char* name) const;

  std::string path_;
  void* handle_ = nullptr;
};

}  // namespace respool::cuda

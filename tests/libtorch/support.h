#pragma once

#include <ATen/ATen.h>
#include <c10/core/GradMode.h>
#include <gmock/gmock.h>

#include <cstdlib>
#include <string>

namespace respool::testing {

// Runs on the CPU and on CUDA, without grad.
class OnEachDevice : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "cuda" && !at::hasCUDA()) GTEST_SKIP() << "needs a CUDA GPU";
    at::manual_seed(0);
  }

  at::Device device() const { return {GetParam()}; }
  at::Tensor noise(at::IntArrayRef shape) const { return at::randn(shape, device()); }

  // The file that run.py has written.
  std::string cases(const std::string& dtype = "float32") const {
    const char* folder = std::getenv("RESPOOL_CASES");
    return std::string(folder ? folder : "(use run.py)") + "/" + GetParam() + "-" + dtype + ".safetensors";
  }

 private:
  c10::NoGradGuard no_grad_;
};

inline bool same(const at::Tensor& a, const at::Tensor& b) {
  return a.dtype() == b.dtype() && a.sizes() == b.sizes() &&
         a.contiguous().view(-1).view(at::kByte).equal(b.contiguous().view(-1).view(at::kByte));
}

template <typename Error>
auto fails_with(const std::string& words) {
  return ::testing::ThrowsMessage<Error>(::testing::HasSubstr(words));
}

}  // namespace respool::testing

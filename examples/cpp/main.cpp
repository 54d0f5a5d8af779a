// A libtorch module under respool, with no Python. Give it a safetensors file to load the weights from.
#include <respool/accelerated.h>
#include <respool/kernels.h>
#include <respool/weights.h>
#include <torch/cuda.h>
#include <torch/nn/modules/linear.h>

#include <iostream>

struct Block : torch::nn::Module {
  explicit Block(int64_t width)
      : scale(register_parameter("scale", torch::ones(width))),
        up(register_module("up", torch::nn::Linear(width, 4 * width))),
        down(register_module("down", torch::nn::Linear(4 * width, width))) {}

  torch::Tensor forward(const torch::Tensor& x) {
    return x + 0.5 * down(up(respool::kernels::rms_norm(x, scale)).relu());
  }

  torch::Tensor scale;
  torch::nn::Linear up;
  torch::nn::Linear down;
};

int main(int argc, char** argv) {
  const torch::Device device = torch::cuda::is_available() ? torch::kCUDA : torch::kCPU;
  Block block(64);
  block.to(device);
  if (argc > 1) respool::load_weights(respool::named_state(block), argv[1]);

  const respool::Accelerated fast([&](const respool::Tensors& in) { return respool::Tensors{block.forward(in[0])}; },
                                  {.state = respool::state_of(block)});

  const torch::NoGradGuard no_grad;
  bool same = true;
  for (int call = 0; call < 10; ++call) {
    const torch::Tensor x = torch::randn({8, 64}, device);
    same &= torch::equal(fast({x})[0], block.forward(x));
  }

  const auto told = fast.explain();
  std::cout << told.replayed_calls << " of " << told.calls << " calls replayed on " << device << ": " << told.ops
            << " ops in " << told.steps << " steps, " << told.fused_kernels << " of them fused"
            << (told.uses_graph ? ", as a CUDA graph" : "") << ". The results are " << (same ? "equal" : "different")
            << ". " << told.reason << '\n';
  return same && told.replayed_calls > 0 ? 0 : 1;
}

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "kernels/reduction.h"
#include "tape/view.h"

namespace respool {

// Where a kernel touches a buffer: element `offset + sum(index[d] * strides[d])` for each index of its space.
struct Access {
  BufferId buffer = -1;
  DType dtype = DType::Other;
  int64_t offset = 0;
  Dims strides;
  bool operator==(const Access&) const = default;
};

// Each arithmetic opcode rounds once, and none is contracted with another. Floats of 8 and 16 bits are only loaded,
// cast, selected and stored, so eager's rounding after an op is an explicit Cast. A cast to E4M3 saturates.
enum class Opcode : uint8_t {
  Load,
  Constant,
  Cast,
  Select,  // in[0] ? in[1] : in[2]
  Add,
  Sub,
  Mul,
  Div,
  Neg,
  Abs,
  Sqrt,
  Equal,
  NotEqual,
  Less,
  LessEqual,
  And,
  Or,
  Xor,
  ShiftLeft,  // by an amount that is out of range, both shift every bit out
  ShiftRight,
  Round,  // to even
  Floor,
  Fma,
  // From here on, CUDA only: no CPU code gives ATen's bits for these whatever the partition.
  Max,
  Min,
  Rsqrt,
  Exp,
  Log,
  Sin,
  Cos,
  Tanh,
  Erf,
  // One instruction each, for float32: within two units in the last place, and with denormals as 0.
  QuickExp2,
  QuickReciprocal,
  MatmulSum,  // in a matmul's stage: the float32 sum for the weight that `bits` counts
};

struct Node {
  Opcode code = Opcode::Constant;
  DType dtype = DType::Other;  // of its value
  std::array<int, 3> in = {-1, -1, -1};
  uint64_t bits = 0;  // a Constant's bytes
  Access access;      // a Load's
  bool operator==(const Node&) const = default;
};

struct Store {
  Access access;
  int node = -1;
  int statistic = 0;  // under a reduction: which of its results
};

struct Touch {
  Access access;
  bool writes;
};

// How a matmul is spread over a GPU. A slab is 64 values of K.
struct Tiling {
  int rows = 0;  // of a block's tile
  int columns = 0;
  int step = 0;  // the slabs that a stage of shared memory holds
  int stages = 0;
  int blocks = 1;          // to a tile: 1, or a cluster with one for each part of K
  bool has_wgmma = false;  // and TMA; otherwise mma.sync and cp.async
  int shared_bytes = 0;

  explicit operator bool() const { return rows > 0; }
};

struct Matmul {
  int64_t rows = 0;           // M
  int64_t depth = 0;          // K
  int64_t part = 0;           // the slabs that are added up before the next ones start again from zero
  bool rounds_parts = false;  // each part's sum is rounded to the input's type
  Access input;               // over rows and depth
  bool unpacks = false;       // the weights are computed, and not only loaded
  bool reads_early = false;   // nothing writes what the weights load, so that need not wait for the kernel before
  Tiling tiling;

  explicit operator bool() const { return rows > 0; }
};

struct Attention {
  int64_t keys = 0;
  int64_t group = 1;  // the heads of queries that share one of keys
  float scale = 1;
  bool is_causal = false;
  int warps = 0;  // of a block
  int tiles = 0;  // of 16 keys, which a warp takes at once

  explicit operator bool() const { return keys > 0; }
};

// A fused kernel, of one of five kinds.
// - Pointwise: at each index of `sizes` it evaluates all nodes, in order, and then does all stores.
// - A reduction: its last dimensions are a row. Its stores name one node, and write statistics of that once a row.
// - Staged: `sizes` counts rows, and for each it runs kernels of the other kinds, in order, in a single launch.
//   Their sizes start with its own, and no row touches what another writes.
// - A matmul, on CUDA: its stages are pointwise epilogues, whose sizes multiply to its rows and then to their own
//   columns. Each has as many of the `weights`, in order. Those are pointwise too, over columns and depth, and their
//   one store is to no buffer.
// - An attention, on CUDA: `sizes` are its result's, and its nodes load the query, the key, the value and any mask.
struct Kernel {
  Dims sizes;
  std::vector<Node> nodes;
  std::vector<Store> stores;
  std::vector<int> ops;  // the tape's ops that it does the work of, sorted
  Reduction reduction;
  std::vector<Kernel> stages;
  std::vector<BufferId> locals;  // temporaries that only its stages use, and that need not reach memory
  Matmul matmul;
  std::vector<Kernel> weights;
  Attention attention;

  // Appends a node unless an equal one is there. Returns its index.
  int add(const Node& node);
  void add_ops(const std::vector<int>& more);

  int64_t numel() const { return product(sizes); }
  // The number of dimensions before a reduction's row; all of them in other kernels.
  size_t outer_rank() const;
  // These two leave out the accesses of a staged kernel's stages.
  std::vector<Access> loads() const;
  std::vector<Touch> touches() const;  // in the order of `for_each_access`

  std::vector<BufferId> reads() const;
  std::vector<BufferId> writes() const;

  template <typename Visitor>
  void for_each_access(Visitor&& visit) {
    for (Store& store : stores) visit(store.access);
    for (Node& node : nodes) {
      if (node.code == Opcode::Load) visit(node.access);
    }
    for (Kernel& stage : stages) stage.for_each_access(visit);
    if (matmul) visit(matmul.input);
    for (Kernel& weight : weights) {
      for (Node& node : weight.nodes) {
        if (node.code == Opcode::Load) visit(node.access);
      }
    }
  }
};

// Drops the nodes that no store needs, and merges equal ones.
void prune(Kernel& kernel);

}  // namespace respool

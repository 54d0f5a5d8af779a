#pragma once

#include <optional>

#include "kernels/kernel.h"

// The algebra of a kernel's index space. Every access stays affine, so all of it is integer arithmetic on strides.
namespace respool {

// Drops dimensions of size 1, orders the rest by the first store's strides and joins those that all accesses allow.
// A reduction's row stays last and in order.
void simplify(Kernel& kernel);

// Joins the neighbours that all accesses allow among the dimensions [begin, end).
void join_dims(Kernel& kernel, size_t begin, size_t end);

// Splits dimension `dim` into (size / inner, inner).
void split(Kernel& kernel, size_t dim, int64_t inner);

void permute(Kernel& kernel, const std::vector<size_t>& order);

// Keeps the indices [begin, end) of one dimension.
void narrow(Kernel& kernel, size_t dim, int64_t begin, int64_t end);

// Orders and splits the dimensions so that the first ones count the rows of a matrix, and the others its columns, as
// `access` walks it. False if that is not possible. The access must be one of the kernel's.
bool align_to_matrix(Kernel& kernel, const Access& access, int64_t rows, int64_t row_stride);

// How many of the first sizes multiply to `count`.
size_t leading_rank(const Dims& sizes, int64_t count);

// Which index of a producer each index of a consumer refers to.
struct IndexMap {
  Dims origin;              // the producer's index at the consumer's index 0
  std::vector<int> target;  // for each consumer dimension, the producer dimension that it moves along, or -1
  Dims step;                // and how far

  // One of the producer's accesses, in the consumer's space.
  Access apply(const Access& access) const;
};

// Proves that all that the consumer reaches through `load` is written by `store`, which runs over `store_sizes`, and
// says from where. Splits the consumer's dimensions as needed, on failure too; `load` must be one of its accesses.
std::optional<IndexMap> locate(Kernel& consumer, const Access& load, const Dims& store_sizes, const Access& store);

// True if it is certain that the accesses share no byte.
bool disjoint(const Dims& a_sizes, const Access& a, const Dims& b_sizes, const Access& b);

// True if it is certain that neither kernel touches what the other writes.
bool are_independent(const Kernel& a, const Kernel& b);

// True if the result cannot depend on the order in which the indices run.
bool is_race_free(const Kernel& kernel);

// True if every access that touches an element for each index is dense, or nearly, along a dimension from `first` on.
bool is_dense_from(const Kernel& kernel, size_t first);

// The bytes that an access reaches, counting a broadcast element once.
int64_t bytes_touched(const Dims& sizes, const Access& access);

}  // namespace respool

#include "engine/launch/selection.h"

#include <utility>

#include "base/names.h"
#include "engine/aten/op_rules.h"
#include "engine/aten/tensors.h"

namespace respool {

Indexing Indexing::of(const c10::OperatorHandle& handle, c10::ArrayRef<c10::IValue> arguments, int64_t rank) {
  const std::string_view name = base_name(handle);
  const auto position = [&](const char* parameter) {
    return handle.schema().argumentIndexWithName(parameter).value_or(-1);
  };
  const auto dim = [&] { return c10::maybe_wrap_dim(argument(handle, arguments, "dim")->toInt(), rank); };
  if (rank == 0) return {};
  if (is_one_of(name, {"index_put_", "_index_put_impl_"})) return {position("indices")};
  if (is_one_of(name, {"index_copy_", "index_fill_", "index_add_", "index_reduce_"})) return {position("index"), dim()};
  if (is_one_of(name, {"scatter_", "scatter_add_", "scatter_reduce_"})) return {position("index"), 0, dim()};
  if (is_one_of(name, {"masked_fill_", "masked_scatter_"})) return {position("mask"), 0, std::nullopt, true};
  return {};
}

Selection::Selection(const Indexing& indexing) : indexing_(indexing) { indices_.resize(indexing.skipped_dims); }

void Selection::add_index(const at::Tensor& index) {
  indices_.push_back(index.defined() ? std::optional(index.clone()) : std::nullopt);
  has_mask_ |= index.defined() && index.element_size() == 1;
}

at::Tensor Selection::read(const at::Tensor& whole) const {
  if (indices_.empty() || has_mask_) return whole.clone();
  return indexing_.scatter_dim ? whole.gather(*indexing_.scatter_dim, *indices_.get(0)) : whole.index(indices_);
}

void Selection::write(const at::Tensor& whole, const at::Tensor& values) const {
  if (indices_.empty()) {
    whole.copy_(values);
  } else if (indexing_.scatter_dim) {
    whole.scatter_(*indexing_.scatter_dim, *indices_.get(0), values);
  } else if (indexing_.broadcasts_mask) {
    const at::Tensor mask = indices_.get(0)->expand_as(whole);
    whole.masked_scatter_(mask, values.masked_select(mask));
  } else {
    whole.index_put_(indices_, has_mask_ ? values.index(indices_) : values);
  }
}

View as_integers(View view) {
  for (const c10::ScalarType type : {at::kByte, at::kShort, at::kInt, at::kLong}) {
    if (std::cmp_equal(c10::elementSize(type), view.item_size)) set_type(view, type);
  }
  return view;
}

}  // namespace respool

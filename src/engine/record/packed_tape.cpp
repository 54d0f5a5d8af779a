#include "engine/record/packed_tape.h"

#include <algorithm>
#include <tuple>
#include <type_traits>

#include "engine/aten/tensors.h"

namespace respool {
namespace {

// Bytes of a storage. A larger one stays where it is, since packing copies it twice.
constexpr size_t kLargestPacked = 64 << 10;

struct OpWithCall {
  Op op;
  AtenCall call;
};

struct BufferConstant {
  BufferId buffer;
  c10::Storage storage;
};

// The members that own memory. Any other stays in its object, so to miss one here costs only heap.
auto owners(View& view) { return std::tie(view.sizes, view.strides); }
auto owners(AtenCall::Hole& hole) { return std::tie(hole.args); }
auto owners(BufferConstant& constant) { return std::tie(constant.storage); }
auto owners(OpWithCall& entry) {
  auto& [op, call] = entry;
  return std::tie(op.name, op.args, op.written, op.results, call.arguments, call.holes, call.requires_grad, call.values,
                  call.contents);
}

// Takes from objects the memory that they own, and gives it back to them in the same order.
class Packer {
 public:
  template <typename Item>
  void pack(Item& item) {
    if constexpr (std::is_class_v<Item>) std::apply([&](auto&... members) { (pack(members), ...); }, owners(item));
  }

  template <typename Item>
  void unpack(Item& item) {
    if constexpr (std::is_class_v<Item>) std::apply([&](auto&... members) { (unpack(members), ...); }, owners(item));
  }

 private:
  enum class Kind : uint8_t { Untouched, Packed, List, String, Tensor };

  template <typename Item>
  struct Queue {
    std::vector<Item> items;
    size_t next = 0;
  };

  template <typename... Items>
  using Queues = std::tuple<Queue<Items>...>;

  template <typename Item>
  void push(Item item) {
    std::get<Queue<Item>>(queues_).items.push_back(std::move(item));
  }

  template <typename Item>
  Item pop() {
    Queue<Item>& queue = std::get<Queue<Item>>(queues_);
    return std::move(queue.items[queue.next++]);
  }

  // An object goes before what it owns, which may be of its own type.
  template <typename Item>
  void push_packed(Item item) {
    std::vector<Item>& items = std::get<Queue<Item>>(queues_).items;
    const size_t place = items.size();
    items.emplace_back();
    pack(item);
    items[place] = std::move(item);
  }

  template <typename Item>
  Item pop_unpacked() {
    Item item = pop<Item>();
    unpack(item);
    return item;
  }

  void push_bytes(std::string_view bytes) {
    push(bytes.size());
    std::vector<char>& items = std::get<Queue<char>>(queues_).items;
    items.insert(items.end(), bytes.begin(), bytes.end());
  }

  std::string_view pop_bytes() {
    const auto count = pop<size_t>();
    Queue<char>& queue = std::get<Queue<char>>(queues_);
    return {queue.items.data() + std::exchange(queue.next, queue.next + count), count};
  }

  template <typename Item>
  void pack(std::vector<Item>& items) {
    push(items.size());
    for (auto&& item : std::exchange(items, {})) push_packed<Item>(std::move(item));
  }

  template <typename Item>
  void unpack(std::vector<Item>& items) {
    items.resize(pop<size_t>());
    for (auto&& item : items) item = pop_unpacked<Item>();
  }

  void pack(std::string& text) { push_bytes(std::exchange(text, {})); }
  void unpack(std::string& text) { text = pop_bytes(); }

  void pack(c10::Storage& storage) {
    if (!storage.device().is_cpu() || storage.nbytes() > kLargestPacked) return push(Kind::Untouched);
    push(Kind::Packed);
    push_bytes({static_cast<const char*>(storage.data()), storage.nbytes()});
    storage = {};
  }

  void unpack(c10::Storage& storage) {
    if (pop<Kind>() == Kind::Untouched) return;
    const std::string_view bytes = pop_bytes();
    storage = allocate({}, std::ssize(bytes));
    std::ranges::copy(bytes, static_cast<char*>(storage.mutable_data()));
  }

  // A call's tensors are wrapped numbers and copies that only the call holds, so their identity does not matter.
  void pack(at::Tensor& tensor) {
    if (!tensor.defined() || unsupported_kind(tensor)) return push(Kind::Untouched);
    push(Kind::Packed);
    push_packed(tensor.storage());
    push_packed(layout_of(tensor));
    push(tensor.unsafeGetTensorImpl()->is_wrapped_number());
    tensor.reset();
  }

  void unpack(at::Tensor& tensor) {
    if (pop<Kind>() == Kind::Untouched) return;
    const auto storage = pop_unpacked<c10::Storage>();
    tensor = make_tensor(storage, 0, pop_unpacked<View>());
    if (pop<bool>()) tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  }

  void pack(c10::IValue& value) {
    if (value.isTensor()) {
      push(Kind::Tensor);
      pack(value.toTensor());
    } else if (value.isString()) {
      push(Kind::String);
      push_bytes(std::exchange(value, {}).toStringView());
    } else if (value.isList()) {
      push(Kind::List);
      const c10::impl::GenericList list = std::exchange(value, {}).toList();
      push(list.elementType());
      std::vector<c10::IValue> items = list.vec();
      pack(items);
    } else {
      push(Kind::Untouched);
    }
  }

  void unpack(c10::IValue& value) {
    const auto kind = pop<Kind>();
    if (kind == Kind::Tensor) {
      unpack(value.toTensor());
    } else if (kind == Kind::String) {
      value = std::string(pop_bytes());
    } else if (kind == Kind::List) {
      const c10::impl::GenericList list(pop<c10::TypePtr>());
      std::vector<c10::IValue> items;
      unpack(items);
      for (c10::IValue& item : items) list.push_back(std::move(item));
      value = list;
    }
  }

  Queues<Kind, bool, char, int, int64_t, size_t, View, AtenCall::Hole, c10::IValue, c10::Storage, c10::TypePtr> queues_;
};

}  // namespace

struct PackedTape::Contents {
  std::vector<OpWithCall> ops;
  std::vector<BufferConstant> constants;
  Packer of_ops;
  Packer of_constants;
};

PackedTape::PackedTape() : contents_(std::make_unique<Contents>()) {}

PackedTape::~PackedTape() = default;

void PackedTape::add_op(Op op, AtenCall call) {
  op.call.reset();
  OpWithCall entry{std::move(op), std::move(call)};
  contents_->of_ops.pack(entry);
  contents_->ops.push_back(std::move(entry));
}

void PackedTape::add_constant(BufferId buffer, c10::Storage constant) {
  BufferConstant entry{buffer, std::move(constant)};
  contents_->of_constants.pack(entry);
  contents_->constants.push_back(std::move(entry));
}

void PackedTape::unpack_into(Recording& recording) {
  const std::unique_ptr<Contents> packed = std::exchange(contents_, std::make_unique<Contents>());
  for (OpWithCall& entry : packed->ops) {
    packed->of_ops.unpack(entry);
    entry.op.call = std::make_shared<AtenCall>(std::move(entry.call));
    recording.tape.ops.push_back(std::move(entry.op));
  }
  for (BufferConstant& constant : packed->constants) {
    packed->of_constants.unpack(constant);
    recording.sources[constant.buffer].constant = std::move(constant.storage);
  }
}

}  // namespace respool

#pragma once

#include <cstddef>
#include <list>
#include <unordered_map>
#include <utility>

namespace respool {

// A map of bounded size that evicts the least recently used entry. It does no locking.
template <typename Key, typename Value, typename Hash = std::hash<Key>>
class LruCache {
 public:
  explicit LruCache(size_t capacity) : capacity_(capacity) {}
  LruCache(const LruCache&) = delete;
  LruCache& operator=(const LruCache&) = delete;

  // Null if the key is absent. Counts as a use. The pointer is valid until the entry is evicted.
  Value* find(const Key& key) {
    const auto found = entries_.find(key);
    if (found == entries_.end()) return nullptr;
    order_.splice(order_.begin(), order_, found->second.place);
    return &found->second.value;
  }

  // Adds an entry, or replaces its value.
  Value& put(Key key, Value value) {
    if (Value* known = find(key)) return *known = std::move(value);
    typename Entries::node_type evicted;  // destroyed last, since its destructor may use the cache
    if (entries_.size() == capacity_) {
      evicted = entries_.extract(*order_.back());
      order_.pop_back();
    }
    auto& [stored_key, entry] = *entries_.emplace(std::move(key), Entry{std::move(value), {}}).first;
    entry.place = order_.insert(order_.begin(), &stored_key);
    return entry.value;
  }

  // The value that was used last, or null.
  Value* newest() { return order_.empty() ? nullptr : find(*order_.front()); }

  size_t size() const { return entries_.size(); }

  void clear() {
    order_.clear();
    Entries().swap(entries_);
  }

 private:
  struct Entry {
    Value value;
    typename std::list<const Key*>::iterator place;
  };
  using Entries = std::unordered_map<Key, Entry, Hash>;

  size_t capacity_;
  Entries entries_;
  std::list<const Key*> order_;  // the most recently used first
};

}  // namespace respool

#include "frontend/guards/probes.h"

#include <cstring>
#include <limits>

namespace respool {
namespace {

constexpr size_t kWordsAhead = 32;
constexpr size_t kObjectsAhead = 64;

uint64_t word_at(const char* address) {
  uint64_t word = 0;
  std::memcpy(&word, address, sizeof(word));
  return word;
}

}  // namespace

void Probes::add_object(PyObject* object, const void* word) {
  if (forms_.size() > std::numeric_limits<uint16_t>::max()) {
    add(object->ob_type);
    return add(word, sizeof(uint64_t));
  }
  const auto* address = static_cast<const char*>(word);
  const Form form{Py_TYPE(object), reinterpret_cast<const char*>(&object->ob_type) - address};
  const auto [entry, is_new] = form_index_.emplace(form, forms_.size());
  if (is_new) forms_.push_back(form);
  objects_.push_back({address, word_at(address)});
  form_of_.push_back(entry->second);
}

void Probes::add(const void* address, size_t bytes) {
  const auto* byte = static_cast<const char*>(address);
  const char* end = byte + bytes;
  for (byte -= reinterpret_cast<uintptr_t>(byte) % sizeof(uint64_t); byte < end; byte += sizeof(uint64_t)) {
    if (words_.empty() || words_.back().address != byte) words_.push_back({byte, word_at(byte)});
  }
}

bool Probes::objects_hold() const {
  const size_t count = objects_.size();
  for (size_t i = 0; i < count; ++i) {
    if (i + kObjectsAhead < count) __builtin_prefetch(objects_[i + kObjectsAhead].address);
    const auto& [address, value] = objects_[i];
    const Form& form = forms_[form_of_[i]];
    if (word_at(address + form.type_offset) != reinterpret_cast<uintptr_t>(form.type) || word_at(address) != value) {
      return false;
    }
  }
  return true;
}

bool Probes::words_hold() const {
  const size_t count = words_.size();
  for (size_t i = 0; i < count; ++i) {
    if (i + kWordsAhead < count) __builtin_prefetch(words_[i + kWordsAhead].address);
    if (word_at(words_[i].address) != words_[i].value) return false;
  }
  return true;
}

}  // namespace respool

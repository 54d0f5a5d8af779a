#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "frontend/cpython/python.h"
#include "frontend/guards/tensor_probes.h"

namespace respool {

// Words of memory with the values that they had. If all still have them, the objects that they belong to have not
// changed, and that is found out without a branch on any object's kind.
//
// Every object that is added must be alive when the probes are checked. Objects' types are checked first, and then
// words in the order of adding, up to the first that differs. So a pointer that is added before its target keeps the
// check from reading freed memory. The check is bound by memory, and is quickest if objects come in order of address.
class Probes {
 public:
  // The object's type, and one aligned word that lies in the object or just before it.
  void add_object(PyObject* object, const void* word);
  void add_object(PyObject* object) { add_object(object, &object->ob_type); }

  // The aligned words that cover these bytes.
  void add(const void* address, size_t bytes);

  template <typename Field>
  void add(const Field& field) {
    add(&field, sizeof(Field));  // NOLINT(bugprone-sizeof-expression): a field may be a pointer
  }

  TensorProbes& tensors() { return tensors_; }

  bool hold() const { return objects_hold() && tensors_.hold() && words_hold(); }

 private:
  struct Word {
    const char* address;
    uint64_t value;
  };

  // What many objects have in common.
  struct Form {
    PyTypeObject* type;
    ptrdiff_t type_offset;                          // from the object's word to its `ob_type`
    auto operator<=>(const Form&) const = default;  // NOLINT(modernize-use-nullptr): the 0 is the compiler's
  };

  bool objects_hold() const;
  bool words_hold() const;

  std::vector<Word> objects_;
  std::vector<uint16_t> form_of_;  // for each of `objects_`
  std::vector<Form> forms_;
  std::map<Form, uint16_t> form_index_;
  TensorProbes tensors_;
  std::vector<Word> words_;
};

}  // namespace respool

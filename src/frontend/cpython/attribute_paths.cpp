#include "frontend/cpython/attribute_paths.h"

#include "base/names.h"
#include "frontend/cpython/object_kind.h"

namespace respool {
namespace {

void add_texts(PyObject* object, std::vector<py::str>& texts) {
  if (PyUnicode_Check(object)) texts.emplace_back(text_of(object));
  if (!PyTuple_CheckExact(object)) return;
  for (const py::handle item : py::handle(object)) add_texts(item.ptr(), texts);
}

}  // namespace

std::vector<py::str> attributes_in_format(std::string_view format) {
  std::vector<py::str> names;
  for (size_t at = format.find('{'); (at = format.find('.', at)) != std::string_view::npos;) {
    const size_t begin = at + 1;
    at = format.find_first_of(".[!:{}", begin);
    if (at != std::string_view::npos && at > begin) names.emplace_back(format.substr(begin, at - begin));
  }
  return names;
}

// An attrgetter keeps each path as a tuple of its names.
std::vector<py::str> attributes_read_by(PyObject* object) {
  std::vector<py::str> names;
  if (!is_one_of(Py_TYPE(object)->tp_name, {"operator.attrgetter", "operator.methodcaller"})) return names;
  for (PyObject* held : held_by(object)) add_texts(held, names);
  return names;
}

}  // namespace respool

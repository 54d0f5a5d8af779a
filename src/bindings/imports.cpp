#include "bindings/imports.h"

namespace respool {
namespace {

// The name of an import may be relative to any package around the code.
void add_import(py::set& modules, const py::handle& name, const py::object& globals) {
  const std::string written(text_of(name.ptr()));
  modules.add(name);
  modules.add(py::str(written.substr(0, written.find('.'))));
  std::string package(text_of(PyDict_GetItemString(globals.ptr(), "__package__")));
  for (; !package.empty(); package.resize(package.rfind('.') == std::string::npos ? 0 : package.rfind('.'))) {
    modules.add(py::str(written.empty() ? package : std::string(package).append(".").append(written)));
  }
}

}  // namespace

void add_modules(py::set& modules, const CodeSet::Member& member) {
  using Role = CodeInfo::Use::Role;
  py::set names;
  member.collect(Role::Import, names);
  for (const py::handle name : names) add_import(modules, name, member.globals);
  names.clear();
  member.collect(Role::Attribute, names);
  member.collect(Role::Global, names);
  if (names.contains("modules") || names.contains("import_module")) member.collect(Role::Text, modules);
  if (names.contains("warn")) modules.add("warnings");  // its filters decide what a warning does
}

}  // namespace respool

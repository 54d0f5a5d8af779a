#include "frontend/guards/fields.h"

namespace respool {
namespace {

std::vector<Field> function_fields(const PyFunctionObject& function) {
  std::vector<Field> fields = {{"__name__", &function.func_name},
                               {"__qualname__", &function.func_qualname},
                               {"__module__", &function.func_module},
                               {"__doc__", &function.func_doc},
                               {"__code__", &function.func_code},
                               {"__defaults__", &function.func_defaults},
                               {"__kwdefaults__", &function.func_kwdefaults},
                               {"__annotations__", &function.func_annotations},
                               {"__closure__", &function.func_closure},
                               {"__globals__", &function.func_globals}};
#if PY_VERSION_HEX >= 0x030c0000
  fields.push_back({"__type_params__", &function.func_typeparams});
#endif
#if PY_VERSION_HEX >= 0x030e0000
  fields.push_back({"__annotate__", &function.func_annotate});
#endif
  return fields;
}

std::vector<Field> member_fields(PyObject* object) {
  std::vector<Field> fields;
  for (const PyMemberDef* member = native_base(Py_TYPE(object))->tp_members; member && member->name; ++member) {
    if (member->type != T_OBJECT && member->type != T_OBJECT_EX) continue;
    auto* const* slot = reinterpret_cast<PyObject**>(reinterpret_cast<char*>(object) + member->offset);
    const bool is_constant = (member->flags & READONLY) && (!*slot || is_value(*slot));
    if (!is_constant) fields.push_back({member->name, slot});
  }
  return fields;
}

}  // namespace

std::vector<Field> named_fields(PyObject* object, ObjectKind kind, const py::handle& names) {
  std::vector<Field> fields;
  if (kind == ObjectKind::Function) fields = function_fields(*reinterpret_cast<PyFunctionObject*>(object));
  if (kind == ObjectKind::WeakRef || (kind == ObjectKind::Token && !PyType_Check(object)))
    fields = member_fields(object);
  std::erase_if(fields, [&](const Field& field) { return !names.contains(field.name); });
  return fields;
}

}  // namespace respool

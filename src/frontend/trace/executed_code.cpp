#include "frontend/trace/executed_code.h"

#include <algorithm>
#include <unordered_map>

#include "base/lru_cache.h"
#include "base/names.h"
#include "frontend/cpython/bytecode.h"
#include "frontend/trace/error_handlers.h"

namespace respool {
namespace {

using Role = CodeInfo::Use::Role;

constexpr size_t kMaxCached = 1 << 14;

struct Tables {
  std::vector<std::pair<std::string, bool>> library_folders;
  std::vector<std::string> files;
  std::unordered_map<std::string, int32_t> file_index;
  LruCache<PyCodeObject*, std::shared_ptr<const CodeInfo>> infos{kMaxCached};
};

Tables& tables() {
  static auto* const shared = new Tables;  // holds Python objects, so it must not be destroyed at exit
  return *shared;
}

// The name that an instruction reads or writes, or null.
PyObject* name_in(PyCodeObject* code, int opcode, int argument) {
  constexpr int kAttributeShift = PY_VERSION_HEX >= 0x030c0000 ? 1 : 0;
  switch (opcode) {
    case LOAD_GLOBAL:
      return PyTuple_GET_ITEM(code->co_names, argument >> 1);
    case LOAD_ATTR:
      return PyTuple_GET_ITEM(code->co_names, argument >> kAttributeShift);
#if PY_VERSION_HEX >= 0x030c0000
    case LOAD_SUPER_ATTR:
      return PyTuple_GET_ITEM(code->co_names, argument >> 2);
    case LOAD_FROM_DICT_OR_GLOBALS:
#else
    case LOAD_METHOD:
#endif
    case LOAD_NAME:
    case STORE_NAME:
    case STORE_GLOBAL:
    case DELETE_GLOBAL:
    case STORE_ATTR:
    case DELETE_ATTR:
    case IMPORT_FROM:
      return PyTuple_GET_ITEM(code->co_names, argument);
    case LOAD_DEREF:
    case STORE_DEREF:
      return PyTuple_GET_ITEM(code->co_localsplusnames, argument);
    default:
      return nullptr;
  }
}

Role role_of(int opcode) {
  switch (opcode) {
#if PY_VERSION_HEX >= 0x030c0000
    case LOAD_FROM_DICT_OR_GLOBALS:
#endif
    case LOAD_GLOBAL:
    case STORE_GLOBAL:
    case DELETE_GLOBAL:
    case LOAD_NAME:
    case STORE_NAME:
      return Role::Global;
    case LOAD_DEREF:
    case STORE_DEREF:
      return Role::Cell;
    default:
      return Role::Attribute;
  }
}

bool loads_constant(int opcode) {
#ifdef RETURN_CONST
  if (opcode == RETURN_CONST) return true;
#endif
  return opcode == LOAD_CONST;
}

bool loads_number(PyCodeObject* code, int opcode, int argument) {
#ifdef LOAD_SMALL_INT
  if (opcode == LOAD_SMALL_INT) return true;
#endif
  return opcode == LOAD_CONST && PyLong_CheckExact(PyTuple_GET_ITEM(code->co_consts, argument));
}

bool loads_enter([[maybe_unused]] int opcode, [[maybe_unused]] int argument) {
#ifdef LOAD_SPECIAL
  return opcode == LOAD_SPECIAL && argument == 0;
#else
  return false;
#endif
}

void add_identifiers(CodeInfo& info, PyObject* constant, int line) {
  const std::string_view text = PyUnicode_CheckExact(constant) ? text_of(constant) : "";
  if (!text.empty() && text.find(' ') == std::string_view::npos)
    info.uses.push_back({borrowed(constant), Role::Text, false, line});
  if (!PyTuple_CheckExact(constant) && !PyFrozenSet_CheckExact(constant)) return;
  for (const py::handle item : py::handle(constant)) add_identifiers(info, item.ptr(), line);
}

bool is_subscript(int opcode, [[maybe_unused]] int argument) {
#ifdef NB_SUBSCR
  return opcode == BINARY_OP && argument == NB_SUBSCR;
#else
  return opcode == BINARY_SUBSCR;
#endif
}

bool starts_call(int opcode) {
#ifdef PRECALL
  return opcode == PRECALL;
#else
  return opcode == CALL;
#endif
}

// `name in x.__dict__`, `x.__dict__["name"]` and `x.__dict__.get("name")`, as every nn.Module runs them.
std::set<int> find_keyed_dict_reads(PyCodeObject* code) {
  struct Instruction {
    int opcode;
    int argument;
    int offset;
  };
  std::vector<Instruction> all;
  for_each_instruction(code, [&](int opcode, int argument, int offset) {
    if (opcode != CACHE) all.push_back({opcode, argument, offset});
  });
  const auto name_at = [&](size_t i) { return text_of(name_in(code, all[i].opcode, all[i].argument)); };
  // Each argument of such a call is one instruction, so a constant is not just the start of a computed name.
  const auto is_call_after = [&](size_t first, int count) {
    return first + count < all.size() && starts_call(all[first + count].opcode) && all[first + count].argument == count;
  };
  std::set<int> offsets;
  for (size_t i = 0; i + 2 < all.size(); ++i) {
    if (name_at(i) != "__dict__") continue;
    const Instruction& next = all[i + 1];
    const Instruction& after = all[i + 2];
    const bool gets = name_at(i + 1) == "get" && role_of(next.opcode) == Role::Attribute &&
                      after.opcode == LOAD_CONST && (is_call_after(i + 2, 1) || is_call_after(i + 2, 2));
    if (next.opcode == CONTAINS_OP || gets ||
        (next.opcode == LOAD_CONST && is_subscript(after.opcode, after.argument))) {
      offsets.insert(all[i].offset);
    }
  }
  return offsets;
}

bool assigns_name(int opcode) { return opcode == STORE_ATTR || opcode == STORE_GLOBAL || opcode == STORE_DEREF; }

void note_store(CodeInfo& info, int line, int opcode, int argument, PyObject* name) {
  const bool is_in_place = opcode == BINARY_OP && argument >= NB_INPLACE_ADD && argument <= NB_INPLACE_XOR;
#ifdef STORE_SLICE
  if (opcode == STORE_SLICE) info.stores[line].items = true;
#endif
  if (assigns_name(opcode) || opcode == DELETE_ATTR || opcode == DELETE_GLOBAL) {
    info.stores[line].names.push_back(borrowed(name));
    info.stores[line].buffers |= is_one_of(text_of(name), {"real", "imag", "flat"});  // of a NumPy array
  } else if (opcode == DELETE_DEREF) {
    info.stores[line].anything = true;
  } else if (const bool is_item = opcode == STORE_SUBSCR || opcode == DELETE_SUBSCR; is_item || is_in_place) {
    info.stores[line].items = true;
    info.stores[line].entries |= is_item || argument == NB_INPLACE_OR;
  }
}

std::pair<PyObject*, bool> key_of_dict_owner(PyObject* owner) {
  const bool is_instance = !PyType_Check(owner) && !PyModule_Check(owner);
  return {is_instance ? as_object(Py_TYPE(owner)) : owner, is_instance};
}

// A specialised instruction reads such a `__dict__`, as a SimpleNamespace has, straight from the object, past any trap.
bool has_dict_as_member(PyObject* owner) {
  static PyObject* const name = PyUnicode_InternFromString("__dict__");
  PyObject* descriptor = PyModule_Check(owner) ? nullptr : _PyType_Lookup(Py_TYPE(owner), name);
  return descriptor && Py_IS_TYPE(descriptor, &PyMemberDescr_Type);
}

PyCodeObject* code_of(const CodeInfo& info) { return reinterpret_cast<PyCodeObject*>(info.code.ptr()); }

}  // namespace

std::shared_ptr<const CodeInfo> CodeInfo::of(PyCodeObject* code) {
  Tables& known = tables();
  if (const auto* found = known.infos.find(code)) return *found;
  auto info = std::make_shared<CodeInfo>();
  info->code = borrowed(reinterpret_cast<PyObject*>(code));
  info->keyed_dict_reads = find_keyed_dict_reads(code);
  bool follows_number = false;
  bool follows_enter = false;
  for_each_instruction(code, [&](int opcode, int argument, int offset) {
    const int line = PyCode_Addr2Line(code, offset);
    info->lines.resize(offset / 2 + 1, line);
    if (opcode == CACHE) return;
    if (opcode == IS_OP && follows_number) info->number_identity_tests.insert(line);
    if (opcode == STORE_SUBSCR) info->item_stores.insert(line);
    PyObject* name = name_in(code, opcode, argument);
    note_store(*info, line, opcode, argument, name);
    if (opcode == CALL && follows_enter) info->with_entries.insert(offset);
    follows_number = loads_number(code, opcode, argument);
    follows_enter = loads_enter(opcode, argument);
    info->matches_collections |= opcode == MATCH_SEQUENCE || opcode == MATCH_MAPPING;
    if (name) {
      info->uses.push_back({borrowed(name), role_of(opcode), assigns_name(opcode), line});
      if (opcode == LOAD_ATTR && text_of(name) == "__dict__" && !info->keyed_dict_reads.contains(offset))
        info->whole_dict_reads.insert(line);
    } else if (loads_constant(opcode)) {
      add_identifiers(*info, PyTuple_GET_ITEM(code->co_consts, argument), line);
    }
  });

  const std::string file(text_of(code->co_filename));
  const auto [entry, is_new] = known.file_index.emplace(file, known.files.size());
  if (is_new) known.files.push_back(file);
  info->file = entry->second;
  info->is_model = !is_library(file);
  const std::string_view name = text_of(code->co_qualname);
  info->fills_module = !info->is_model && name == "Module.__init__";
  info->calls_hooks = !info->is_model && name == "Module._call_impl.<locals>.inner";
  if (info->is_model || name.starts_with("ContextDecorator.")) info->is_handled = find_handled_instructions(code);
  known.infos.put(code, info);
  return info;
}

std::string describe(Site site) {
  return site.file < 0 ? "" : tables().files[site.file] + ":" + std::to_string(site.line);
}

bool is_library(const std::string& file) {
  for (const auto& [folder, library] : tables().library_folders) {
    if (file.starts_with(folder)) return library;
  }
  return false;
}

void set_library_folders(std::vector<std::pair<std::string, bool>> folders) {
  tables().library_folders = std::move(folders);
}

void ExecutedCode::Member::collect(Role role, py::set& names) const {
  for (const CodeInfo::Use& use : info->uses) {
    if (use.role == role && lines.contains(use.line)) names.add(use.name);
  }
}

size_t ExecutedCode::add(PyFrameObject* frame) {
  const py::object code = owned(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  py::object globals = owned(PyFrame_GetGlobals(frame));
  const auto [entry, is_new] = index_.try_emplace(std::pair(code.ptr(), globals.ptr()), members_.size());
  if (is_new) members_.push_back({CodeInfo::of(reinterpret_cast<PyCodeObject*>(code.ptr())), std::move(globals), {-1}});
  add_line(entry->second, frame);
  return entry->second;
}

void ExecutedCode::add_line(size_t member, PyFrameObject* frame) {
  Member& ran = members_[member];
  ran.seen.resize(ran.info->lines.size() + 1);
  const int offset = PyFrame_GetLasti(frame);
  auto is_seen = ran.seen[offset < 0 ? 0 : offset / 2 + 1];
  if (!is_seen) ran.lines.insert(ran.info->line_at(frame));
  is_seen = true;
}

void ExecutedCode::add_dict_read(PyObject* owner) {
  const auto key = key_of_dict_owner(owner);
  dict_owners_.emplace(key, borrowed(key.first));
}

bool ExecutedCode::has_read_dict_of(PyObject* owner) const {
  const auto reads_whole_dict = [](const Member& member) {
    return std::ranges::any_of(member.info->whole_dict_reads, [&](int line) { return member.lines.contains(line); });
  };
  return dict_owners_.contains(key_of_dict_owner(owner)) ||
         (has_dict_as_member(owner) && std::ranges::any_of(members_, reads_whole_dict));
}

void ExecutedCode::add_getter(PyObject* getter) {
  if (!has_getter(getter)) getters_.push_back(borrowed(getter));
}

bool ExecutedCode::has_getter(PyObject* getter) const {
  return std::any_of(getters_.begin(), getters_.end(), [&](const py::object& known) { return known.ptr() == getter; });
}

py::set ExecutedCode::attribute_names() const {
  py::set names = computed_names_.attr("copy")();
  for (const Member& member : members_) {
    member.collect(Role::Attribute, names);
    if (!member.info->fills_module) member.collect(Role::Text, names);
  }
  return names;
}

py::set ExecutedCode::model_attribute_names() const {
  py::set names;
  for (const Member& member : members_) {
    if (!member.info->is_model) continue;
    member.collect(Role::Attribute, names);
    member.collect(Role::Text, names);
  }
  return names;
}

void ExecutedCode::add(const ExecutedCode& other) {
  modules_ |= other.modules_;
  operators_ |= other.operators_;
  dict_owners_.insert(other.dict_owners_.begin(), other.dict_owners_.end());
  computed_names_ |= other.computed_names_;
  for (const py::object& getter : other.getters_) add_getter(getter.ptr());
  for (const Member& member : other.members_) {
    const auto [entry, is_new] =
        index_.emplace(std::pair(member.info->code.ptr(), member.globals.ptr()), members_.size());
    if (is_new) members_.push_back(member);
    members_[entry->second].lines.insert(member.lines.begin(), member.lines.end());
  }
}

bool ExecutedCode::ran(PyObject* code) const {
  const auto next = index_.lower_bound({code, nullptr});
  return next != index_.end() && next->first.first == code;
}

bool ExecutedCode::has_run_line(PyFrameObject* frame) const {
  const py::object code = owned(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
  const auto found = index_.find({code.ptr(), owned(PyFrame_GetGlobals(frame)).ptr()});
  return found != index_.end() && members_[found->second].lines.contains(PyFrame_GetLineNumber(frame));
}

bool ExecutedCode::contains(const ExecutedCode& other) const {
  if (!(other.operators_ <= operators_)) return false;
  const auto is_known = [&](const py::object& getter) { return has_getter(getter.ptr()); };
  const auto was_read = [&](const auto& entry) { return dict_owners_.contains(entry.first); };
  if (!(other.computed_names_ <= computed_names_) || !(other.modules_ <= modules_) ||
      !std::ranges::all_of(other.dict_owners_, was_read) ||
      !std::all_of(other.getters_.begin(), other.getters_.end(), is_known))
    return false;
  return std::all_of(other.members_.begin(), other.members_.end(), [&](const Member& member) {
    const auto found = index_.find({member.info->code.ptr(), member.globals.ptr()});
    return found != index_.end() && std::ranges::includes(members_[found->second].lines, member.lines);
  });
}

Site ExecutedCode::entry() const {
  const auto is_forward = [](const Member& m) { return text_of(code_of(*m.info)->co_name) == "forward"; };
  auto found = std::find_if(members_.begin(), members_.end(), [](const Member& m) { return m.info->is_model; });
  const auto forward = std::find_if(members_.begin(), members_.end(), is_forward);
  // A module's forward comes after its decorators.
  if (forward != members_.end() &&
      (found == members_.end() || text_of(code_of(*members_[0].info)->co_name) == "_call_impl")) {
    found = forward;
  }
  return found == members_.end() ? Site{} : Site{-1, found->info->file, code_of(*found->info)->co_firstlineno};
}

bool ExecutedCode::may_assign(PyObject* name) const {
  return std::ranges::any_of(members_, [&](const Member& member) {
    return std::ranges::any_of(member.info->uses, [&](const CodeInfo::Use& use) {
      return (use.assigns || member.info->item_stores.contains(use.line)) && member.lines.contains(use.line) &&
             text_of(use.name.ptr()) == text_of(name);
    });
  });
}

std::optional<Site> ExecutedCode::number_identity_test() const {
  for (const Member& member : members_) {
    for (const int line : member.info->number_identity_tests) {
      if (member.lines.contains(line)) return Site{-1, member.info->file, line};
    }
  }
  return std::nullopt;
}

Site ExecutedCode::find(PyObject* name) const {
  Site best;
  int best_score = 0;
  for (const Member& member : members_) {
    for (const CodeInfo::Use& use : member.info->uses) {
      if (!member.lines.contains(use.line) || text_of(use.name.ptr()) != text_of(name)) continue;
      const int score = 1 + static_cast<int>(use.assigns) + 2 * static_cast<int>(member.info->is_model);
      if (score <= best_score) continue;
      best_score = score;
      best = {-1, member.info->file, use.line};
    }
  }
  return best;
}

}  // namespace respool

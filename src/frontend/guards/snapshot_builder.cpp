#include <algorithm>
#include <deque>

#include "base/names.h"
#include "frontend/cpython/attribute_paths.h"
#include "frontend/guards/fields.h"
#include "frontend/guards/snapshot.h"
#include "frontend/trace/builtin_rules.h"
#include "frontend/trace/python_kernels.h"

namespace respool {
namespace {

using Role = CodeInfo::Use::Role;

constexpr size_t kMaxNodes = 1 << 21;

// Which entries of a dict are compared. From kGlobals on, there is a filter for each dict of globals.
enum Filter : uint16_t { kAllEntries, kNamedEntries, kAllButCaches, kOldEntries, kLoggerLevels, kGlobals };

// What a dict is to the object that it was reached from.
enum class Use : uint8_t {
  Container,
  Attributes,
  Namespace,
  Exposed,  // attributes that the code can reach without their names, as through `vars`
};

// Every nn.Module has the first of these, and a forward hardly ever reads them. A Triton kernel has the others.
bool is_bookkeeping(std::string_view name) {
  return is_one_of(
      name, {"_non_persistent_buffers_set", "_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks",
             "_load_state_dict_post_hooks", "__globals__", "used_global_vals", "device_caches"});
}

// Every nn.Module has several. To probe each for attributes of its own would multiply the time of a check.
bool is_hook_table(PyObject* object, const py::object& name) {
  return PyODict_CheckExact(object) && text_of(name.ptr()).find("_hooks") != std::string_view::npos && !dict_of(object);
}

// The entries of these are attributes of the module, and users know them as such.
bool holds_attributes(std::string_view name) { return is_one_of(name, {"_modules", "_parameters", "_buffers"}); }

py::set set_of(std::initializer_list<const char*> names) {
  py::set set;
  for (const char* name : names) set.add(name);
  return set;
}

// From Python 3.14 on, a class keeps these two attributes under other keys.
py::set with_keys_in_classes(py::set names) {
  if (names.contains("__annotations__")) names.add("__annotations_cache__");
  if (names.contains("__annotate__")) names.add("__annotate_func__");
  return names;
}

}  // namespace

// Walks outwards from the roots and from the globals that the code names. It follows every attribute of an instance.
// Of a module or a class, which lead to most of the process, it follows only the names that the code used.
class SnapshotBuilder {
 public:
  SnapshotBuilder(Snapshot& snapshot, const ExecutedCode& code, const py::set& more_names,
                  std::span<const StateSlot> left_out)
      : out_(snapshot),
        code_(code),
        left_out_(left_out),
        names_(with_keys_in_classes(code.attribute_names() | more_names)),
        model_names_(with_keys_in_classes(code.model_attribute_names() | more_names)) {}

  // The names that the attrgetters on the walk look up, and that the walk did not follow.
  const py::set& missed_names() const { return missed_names_; }

  void build(const std::vector<Root>& roots) {
    names_ |= set_of({"__getattr__", "__dir__", "__array_interface__"});  // C code looks these up
    if (may_warn()) names_ |= set_of({"filters", "_warnings_context", "_filters"});
    if (names_.contains("apply")) names_ |= set_of({"forward", "setup_context"});  // of an autograd.Function
    out_.extras_ = {names_.contains("_version"), names_.contains("grad"),
                    names_.contains("_base") || names_.contains("is_leaf") || names_.contains("grad_fn")};
    py::set caches = set_of({"__slotnames__", "__warningregistry__"});
    if (!names_.contains("__annotations__")) caches |= set_of({"__annotations__", "__annotations_cache__"});
    py::set of_loggers = set_of({"level", "disabled", "parent", "manager", "_disable"}) | model_names_;
    of_loggers.attr("discard")("_cache");
    out_.filters_ = {{}, {names_}, {caches, NameFilter::Mode::Except}, {{}, NameFilter::Mode::Oldest}, {of_loggers}};
    for (const Root& root : roots) follow(-1, root.object, {-1, py::str(root.name), true}, true);
    static PyTypeObject* const tensor = type_named("torch", "Tensor");  // which a factory can give from nothing
    follow(-1, as_object(tensor), {-1, py::str("Tensor"), true}, true);
    add_globals();
    add_operators();
    // What the code names is visited first, so that an object counts as named if any way to it is.
    while ((!named_.empty() || !unnamed_.empty()) && out_.nodes_.size() < kMaxNodes) {
      std::deque<Visit>& queue = named_.empty() ? unnamed_ : named_;
      const Visit next = std::move(queue.front());
      queue.pop_front();
      visit(next);
    }
    if (out_.nodes_.size() >= kMaxNodes) {
      out_.fallback_reason_ = {"it can reach too many Python objects to guard",
                               Advice::for_program("Keep large data outside the model."),
                               {}};
    }
    if (!out_.fallback_reason_) check_closures();
    out_.watch_dicts();
    // A thread-local's `__init__` or a getter can let another thread change what was read before.
    out_.must_check_all_ = true;
    for (const py::object& getter : code_.getters()) add_answer(getter);
    if (numpy_) add_answer(numpy_.attr("geterr"), numpy_error_variable());
  }

 private:
  struct Visit {
    PyObject* object;
    Snapshot::Origin origin;
    bool named;  // the code that ran used every attribute on the way to it
    Use use = Use::Container;
    int32_t holder = -1;
  };

  bool may_warn() const { return names_.contains("warn") || code_.modules().contains("warnings"); }

  // NumPy 1 has none.
  static py::object numpy_error_variable() {
    PyObject* core = PyDict_GetItemString(PyImport_GetModuleDict(), "numpy._core._multiarray_umath");
    const py::object found = core ? py::getattr(core, "_extobj_contextvar", py::none()) : py::none();
    return PyContextVar_CheckExact(found.ptr()) ? found : py::object();
  }

  void add_answer(const py::object& getter, py::object variable = {}) {
    if (py::object value = ask(getter)) {
      out_.answers_.push_back({getter, std::move(value), std::move(variable), {}});
    } else if (getter.ptr() == handled_exception_getter() && !out_.fallback_reason_) {
      out_.fallback_reason_ = {"it reads the exception that its caller is handling", "", {}};
    }
  }

  // Whether NumPy raises on an overflow is a setting of its own.
  void note_numpy(const Visit& at) {
    const PyTypeObject* type =
        PyType_Check(at.object) ? reinterpret_cast<PyTypeObject*>(at.object) : Py_TYPE(at.object);
    const std::string_view name = PyCFunction_Check(at.object)
                                      ? text_of(reinterpret_cast<PyCFunctionObject*>(at.object)->m_module)
                                      : std::string_view(type->tp_name);
    // Much code names these two classes only to test against them.
    const bool is_tested = PyType_Check(at.object) && is_one_of(name, {"numpy.ndarray", "numpy.generic"});
    const bool is_numpy = name.starts_with("numpy") && !is_tested;
    if (is_numpy && at.named) numpy_ = borrowed(PyDict_GetItemString(PyImport_GetModuleDict(), "numpy"));
  }

  Use use_of_attributes(PyObject* owner, Use usual = Use::Attributes) const {
    return code_.has_read_dict_of(owner) ? Use::Exposed : usual;
  }

  // `inspect` and `typing` read annotations, which lead to most of the process. Only what each one is counts.
  void add_annotations(int32_t holder, PyObject* dict, const py::object& name) {
    if (!dict || !PyDict_CheckExact(dict)) return;
    add_node({dict, {holder, name, true}, false, Use::Container, holder}, ObjectKind::Dict, StatePart::Entries);
  }

  void add_globals() {
    std::vector<std::pair<PyObject*, py::set>> by_dict;
    const auto names_in = [&](PyObject* dict) -> py::set& {
      const auto found = std::find_if(by_dict.begin(), by_dict.end(), [&](const auto& e) { return e.first == dict; });
      return found != by_dict.end() ? found->second : by_dict.emplace_back(dict, py::set()).second;
    };
    static const py::handle builtins = py::module_::import("builtins").release();
    for (const ExecutedCode::Member& member : code_.members()) {
      member.collect(Role::Global, names_in(member.globals.ptr()));
      member.collect(Role::Global, names_in(PyModule_GetDict(builtins.ptr())));
    }
    names_in(PyImport_GetModuleDict()) |= code_.modules();
    if (may_warn()) names_in(PyImport_GetModuleDict()).add("warnings");  // its filters decide what a warning does
    for (const auto& [dict, names] : by_dict) {
      out_.held_.push_back(borrowed(dict));
      out_.filters_.push_back({names});
      add_entries({dict, {-1, {}, false}, true, Use::Attributes}, out_.filters_.size() - 1);
    }
  }

  void follow(int32_t holder, PyObject* object, Snapshot::Origin origin, bool named, Use use = Use::Container) {
    if (PyObject* numpys = object ? numpy_object_in(object) : nullptr) note_numpy({numpys, {}, named, use, holder});
    if (!object || is_value(object) || out_.index_.contains(object)) return;
    alive_.push_back(borrowed(object));
    (named ? named_ : unnamed_).push_back({object, std::move(origin), named, use, holder});
  }

  // The dispatcher holds their kernels, where no name leads.
  void add_operators() {
    if (code_.operators().empty()) return;
    add_answer(borrowed(kernel_registrations_getter()));
    for (const py::handle name : code_.operators()) {
      const py::object definition = definition_of_operator(name);
      if (definition.is_none()) continue;
      out_.held_.push_back(definition);
      follow(-1, definition.ptr(), {-1, borrowed(name.ptr()), true}, true);
    }
  }

  // C code can call a function that no name leads to. One that the call itself has made needs no guard.
  void check_closures() {
    for (const ExecutedCode::Member& member : code_.members()) {
      for (const py::handle constant : member.info->code.attr("co_consts")) known_code_.insert(constant.ptr());
    }
    for (const ExecutedCode::Member& member : code_.members()) {
      const py::object& code = member.info->code;
      if (!member.info->is_model || known_code_.contains(code.ptr())) continue;
      for (const py::handle variable : code.attr("co_freevars")) {
        if (text_of(variable.ptr()) == "__class__") continue;
        out_.fallback_reason_ = {"it runs " + std::string(text_of(code.attr("co_qualname").ptr())) +
                                     ", a closure that it reaches where respool cannot look",
                                 "Call it by a name, or pass what it needs as an argument.",
                                 {-1, member.info->file, code.attr("co_firstlineno").cast<int>()}};
        return;
      }
    }
  }

  // Code that has a whole dict of attributes could tell where among them a slot stands, which no signature has.
  size_t without_slots(const Visit& at, ObjectKind kind, StatePart part, size_t filter) {
    if (left_out_.empty() || at.use == Use::Exposed) return filter;
    const bool has_cells = kind == ObjectKind::Function && part == StatePart::Contents;
    PyObject* cells = has_cells ? PyFunction_GET_CLOSURE(at.object) : nullptr;
    py::set keys;
    for (const StateSlot& slot : left_out_) {
      if (part == StatePart::Entries && slot.holder.ptr() == at.object) keys.add(slot.key);
      for (Py_ssize_t i = 0; cells && i < Py_SIZE(cells); ++i) {
        if (PyTuple_GET_ITEM(cells, i) == slot.holder.ptr()) keys.add(i);
      }
    }
    if (keys.empty()) return filter;
    out_.filters_.push_back({out_.filters_[filter].names, out_.filters_[filter].mode, keys});
    return out_.filters_.size() - 1;
  }

  // Adds a node, and returns its index. What it read stays in `reading_`.
  int32_t add_node(const Visit& at, ObjectKind kind, StatePart part, size_t filter = kAllEntries) {
    filter = without_slots(at, kind, part, filter);
    read_part(at.object, kind, part, out_.filters_[filter], out_.extras_, reading_);
    const auto size = [](const auto& items) { return static_cast<uint32_t>(items.size()); };
    out_.nodes_.push_back({at.object, Py_TYPE(at.object), 0, at.holder, size(out_.objects_),
                           size(out_.objects_) + size(reading_.objects), size(out_.words_),
                           size(out_.words_) + size(reading_.words), static_cast<uint16_t>(filter), kind, part});
    out_.origins_.push_back(at.origin);
    out_.words_.insert(out_.words_.end(), reading_.words.begin(), reading_.words.end());
    for (PyObject* object : reading_.objects) {
      out_.objects_.push_back(object);
      out_.values_.push_back(object && is_value(object) ? borrowed(object) : py::object());
      if (out_.values_.back()) out_.note_ids(object);
    }
    return static_cast<int32_t>(out_.nodes_.size()) - 1;
  }

  // C code calls special methods, and a few others such as `keys`, without a name in the model's code.
  bool may_have_run(std::string_view name, PyObject* method) const {
    const bool is_special = name.starts_with("__");
    if (PyFunction_Check(method)) {
      // A decorator's closures all have the same code. `check_closures` sees to one of those.
      return (is_special || !PyFunction_GET_CLOSURE(method)) && code_.ran(PyFunction_GET_CODE(method));
    }
    if (!is_special || (!PyCallable_Check(method) && !Py_TYPE(method)->tp_descr_get)) return false;
    const ObjectKind kind = kind_of(method);
    // Nothing tells whether a method that Cython has compiled ran.
    return kind == ObjectKind::Opaque ? PyCallable_Check(method) != 0 : kind != ObjectKind::Token;
  }

  void add_entries(const Visit& at, size_t filter) {
    const int32_t node = add_node(at, ObjectKind::Dict, StatePart::Entries, filter);
    const std::vector<PyObject*> entries = reading_.objects;
    for (size_t i = 0; i < entries.size(); i += 2) {
      PyObject* key = entries[i];
      PyObject* value = entries[i + 1];
      const bool is_plain_key = is_value(key);
      if (!is_plain_key) follow(node, key, {node, {}, false}, at.named);
      if (at.use == Use::Container || !PyUnicode_CheckExact(key)) {
        follow(node, value, {node, is_plain_key ? borrowed(key) : py::ellipsis(), false}, at.named);
        continue;
      }
      const std::string_view name = text_of(key);
      if (is_one_of(name, {"__annotations__", "__annotations_cache__"}) && !has_name(model_names_, key)) {
        add_annotations(node, value, borrowed(key));
        continue;
      }
      const bool used = filter >= kGlobals || at.use == Use::Exposed || has_name(names_, key);
      const bool is_called = may_have_run(name, value);
      if (!used && (at.use == Use::Namespace ? !is_called : is_bookkeeping(name))) continue;
      const bool is_flattened = holds_attributes(name) && PyDict_Check(value);
      follow(node, value, {node, is_flattened ? py::object() : borrowed(key), true},
             at.named && (used || is_called || is_module_type(Py_TYPE(value))),
             is_flattened ? Use::Attributes : Use::Container);
    }
  }

  void add_dict(const Visit& at) {
    if (at.object == PyImport_GetModuleDict()) return;  // add_globals has the part that counts
    add_entries(at, kAllEntries);
    if (PyODict_Check(at.object) && PyDict_GET_SIZE(at.object) > 1) add_node(at, ObjectKind::Dict, StatePart::Order);
    if (is_defaultdict(at.object)) add_contents(at, ObjectKind::Dict);
  }

  int32_t add_slots(const Visit& at, ObjectKind kind) {
    const int32_t node = add_node(at, kind, StatePart::Attributes);
    for_each_slot(at.object, [&](const char* name, PyObject* value) {
      follow(node, value, {node, py::str(name), true}, at.named && names_.contains(name));
    });
    return node;
  }

  void add_attributes(const Visit& at, ObjectKind kind) {
    const int32_t node = add_slots(at, kind);
    PyObject* dict = dict_of(at.object);
    // A logger leads to every other logger and its streams. Only whether it would emit matters.
    if (dict && is_logging_type(Py_TYPE(at.object)))
      return add_entries({dict, {node, {}, false}, false, Use::Attributes, node}, kLoggerLevels);
    follow(node, dict, {node, {}, false}, at.named, use_of_attributes(at.object));
  }

  void add_fields(const Visit& at, ObjectKind kind) {
    const std::vector<Field> fields = named_fields(at.object, kind, names_);
    if (fields.empty()) return;
    const int32_t node = add_node(at, kind, StatePart::Fields, kNamedEntries);
    for (const auto& [name, slot] : fields) {
      const bool by_model = model_names_.contains(name);
      if (!by_model && name == std::string_view("__annotations__")) add_annotations(node, *slot, py::str(name));
      // `inspect.signature` names these two, which lead to most of the process.
      if (!by_model && is_one_of(name, {"__globals__", "__annotations__"})) continue;
      follow(node, *slot, {node, py::str(name), true}, at.named && by_model);
    }
  }

  void add_token(const Visit& at) {
    out_.held_.push_back(borrowed(at.object));
    for (const py::str& name : attributes_read_by(at.object)) {
      if (!model_names_.contains(name)) missed_names_.add(name);
    }
    if (is_process_group(native_base(Py_TYPE(at.object))->tp_name)) check_process_group(at.object);
    if (!is_one_of(Py_TYPE(at.object)->tp_name, {"operator.itemgetter", "numpy.ufunc"})) return;
    // These use objects that they do not show: a key, or the function of `frompyfunc`.
    for (PyObject* hidden : PyObject_IS_GC(at.object) ? held_by(at.object) : std::vector<PyObject*>()) {
      out_.held_.push_back(borrowed(hidden));
      follow(-1, hidden, at.origin, at.named);
    }
  }

  // Python reports no call of pybind11's methods. A group's collectives are ops, which the recorder sees.
  void check_process_group(PyObject* group) {
    for (const py::handle name : py::handle(native_base(Py_TYPE(group))->tp_dict)) {
      const std::string_view text = text_of(name.ptr());
      const bool is_seen =
          starts_with_one_of(text, {"__", "all", "_all", "reduce", "_reduce"}) ||
          is_one_of(text, {"rank", "size", "name", "group_name", "broadcast", "gather", "scatter", "send"});
      if (is_seen || !names_.contains(name) || out_.fallback_reason_) continue;
      out_.fallback_reason_ = {"it uses a process group's " + std::string(text), "", code_.find(name.ptr())};
    }
  }

  void add_function(const Visit& at) {
    const auto* function = reinterpret_cast<PyFunctionObject*>(at.object);
    const bool ran = code_.ran(function->func_code);
    const int32_t node = add_node(at, ObjectKind::Function, ran ? StatePart::Contents : StatePart::Attributes);
    follow(node, function->func_dict, {node, {}, false}, at.named || ran, use_of_attributes(at.object));
    if (!ran) return;
    out_.held_.push_back(borrowed(function->func_code));
    known_code_.insert(function->func_code);
    const py::object variables = borrowed(function->func_code).attr("co_freevars");
    for (size_t i = 2; i < reading_.objects.size(); ++i) {
      const py::object label = i < kFirstCell ? py::str("defaults") : py::object(variables[py::int_(i - kFirstCell)]);
      follow(node, reading_.objects[i], {i < kFirstCell ? node : -1, label, true}, true);
    }
  }

  int32_t add_contents(const Visit& at, ObjectKind kind) {
    const int32_t node = add_node(at, kind, StatePart::Contents);
    if (!reading_.readable) {
      fall_back_at(at, node, std::string("a ") + Py_TYPE(at.object)->tp_name + " whose state respool cannot read");
    }
    out_.has_buffers_ |= kind == ObjectKind::Bytes;
    const bool has_positions = kind == ObjectKind::List || kind == ObjectKind::Tuple;
    const bool calls_from_c = kind == ObjectKind::Holder || kind == ObjectKind::Dict;
    for (size_t i = 0; i < reading_.objects.size(); ++i) {
      PyObject* item = reading_.objects[i];
      // The tracer does not see what a partial calls.
      if (calls_from_c && fallback_for(item))
        fall_back_at(at, node, "which calls a C function that respool cannot see into");
      follow(node, item, {node, has_positions ? py::int_(i) : py::object(), false}, at.named,
             kind == ObjectKind::Tensor ? use_of_attributes(at.object) : Use::Container);
    }
    return node;
  }

  static Advice advice_on_opaque(std::string_view type) {
    if (type.ends_with("ScriptFunction")) {
      return Advice::for_program("Set PYTORCH_JIT=0, under which torch.jit.script leaves a function in Python.");
    }
    if (type.ends_with("ScriptMethod") || type.ends_with("ScriptModule")) {
      return Advice::for_program("Use the Python module in place of its TorchScript form.");
    }
    return "Use it outside the forward, and pass the result as an argument.";
  }

  void fall_back_at(const Visit& at, int32_t node, const std::string& what) {
    if (!at.named || out_.fallback_reason_) return;
    py::object name;
    const std::string path = out_.path_of(node, &name);
    out_.fallback_reason_ = {"it uses " + path + ", " + what, advice_on_opaque(Py_TYPE(at.object)->tp_name),
                             name ? code_.find(name.ptr()) : Site{}};
  }

  // The tracer judges the calls of C functions that Python makes. That leaves those that are handed to C code such as
  // `map`, and the object of a bound one, such as a list's `append`.
  void add_builtin(const Visit& at) {
    PyObject* self = reinterpret_cast<PyCFunctionObject*>(at.object)->m_self;
    const ObjectKind kind = self ? kind_of(self) : ObjectKind::Token;
    if (kind == ObjectKind::Token || kind == ObjectKind::Module || kind == ObjectKind::Opaque) {
      add_node(at, ObjectKind::Builtin, StatePart::Contents);
    } else {
      add_contents(at, ObjectKind::Builtin);
    }
    if (fallback_for(at.object)) out_.unsafe_functions_.push_back(borrowed(at.object));
  }

  void add_namespace(const Visit& at, ObjectKind kind) {
    const int32_t node = add_contents(at, kind);
    PyObject* dict =
        kind == ObjectKind::Class ? reinterpret_cast<PyTypeObject*>(at.object)->tp_dict : PyModule_GetDict(at.object);
    // Torch and the standard library rebind their own globals as they please.
    const std::string file(kind == ObjectKind::Module ? text_of(PyDict_GetItemString(dict, "__file__")) : "");
    const Use use = use_of_attributes(at.object, Use::Namespace);
    const bool is_stable = kind == ObjectKind::Class || use == Use::Exposed || (!file.empty() && !is_library(file));
    add_entries({dict, {node, {}, false}, at.named, use, node}, is_stable ? kAllButCaches : kNamedEntries);
  }

  // An lru_cache may grow, but what it held must still be there.
  void add_memo(const Visit& at) {
    out_.held_.push_back(borrowed(at.object));
    if (PyObject* function = dict_of(at.object) ? PyDict_GetItemString(dict_of(at.object), "__wrapped__") : nullptr) {
      out_.held_.push_back(borrowed(function));
      follow(-1, function, at.origin, at.named);
    }
    PyObject* table = table_of_memo(at.object);
    if (!table) return;
    const int32_t node = add_node({table, at.origin, false}, ObjectKind::Dict, StatePart::Entries, kOldEntries);
    for (PyObject* entry : reading_.objects) follow(node, entry, {node, py::ellipsis(), false}, at.named);
  }

  void visit(const Visit& at) {
    PyObject* object = at.object;
    if (!out_.index_.emplace(object, out_.index_.size()).second) return;
    const ObjectKind kind = kind_of(object);
    note_numpy(at);
    if (kind == ObjectKind::ThreadLocal || kind == ObjectKind::MemoLink) out_.held_.push_back(borrowed(object));
    if (kind == ObjectKind::ThreadLocal) out_.thread_locals_.push_back(object);
    const auto first_node = static_cast<int32_t>(out_.nodes_.size());
    const bool is_instance = has_attributes(object, kind) &&
                             (!is_hook_table(object, at.origin.label) || has_name(model_names_, at.origin.label.ptr()));
    if (is_instance && kind != ObjectKind::Tensor) {
      add_attributes(at, kind);
    } else if (has_slots(object)) {
      add_slots(at, kind);  // its dict is among its contents
    }
    switch (kind) {
      case ObjectKind::Value:
      case ObjectKind::Plain:
        break;
      case ObjectKind::Token:
        add_token(at);
        break;
      case ObjectKind::Memo:
        add_memo(at);
        break;
      case ObjectKind::Dict:
        add_dict(at);
        break;
      case ObjectKind::Function:
        add_function(at);
        break;
      case ObjectKind::Builtin:
        add_builtin(at);
        break;
      case ObjectKind::Class:
      case ObjectKind::Module:
        add_namespace(at, kind);
        break;
      default:
        add_contents(at, kind);
    }
    add_fields(at, kind);
    if (kind == ObjectKind::Tensor) out_.storages_.emplace(storage_identity(object), object);
    if (kind == ObjectKind::Generator) out_.generators_.insert(generator_identity(object));
    PyTypeObject* type = Py_TYPE(object);
    if (is_instance || (kind != ObjectKind::Token && kind != ObjectKind::Opaque && native_base(type) != type)) {
      follow(first_node, as_object(type), {-1, py::str(type->tp_name), true}, at.named);
    }
  }

  Snapshot& out_;
  const ExecutedCode& code_;
  std::span<const StateSlot> left_out_;
  py::set names_;
  py::set model_names_;
  py::set missed_names_;
  py::object numpy_;
  std::vector<py::object> alive_;  // all that it has queued
  std::deque<Visit> named_;
  std::deque<Visit> unnamed_;
  std::unordered_set<PyObject*> known_code_;  // of the functions that are guarded, or made by the code that ran
  Reading reading_;
};

Snapshot::Snapshot(const std::vector<Root>& roots, const ExecutedCode& code, std::span<const StateSlot> left_out) {
  const CollectorPause pause;
  for (py::set more_names;; *this = Snapshot()) {
    SnapshotBuilder builder(*this, code, more_names, left_out);
    builder.build(roots);
    names_in_getters_ = more_names;
    if (builder.missed_names().empty()) return;
    more_names |= builder.missed_names();
  }
}

}  // namespace respool

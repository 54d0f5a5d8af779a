#include <algorithm>
#include <deque>

#include "bindings/builtin_rules.h"
#include "bindings/fields.h"
#include "bindings/imports.h"
#include "bindings/snapshot.h"
#include "tape/names.h"

namespace respool {
namespace {

using Role = CodeInfo::Use::Role;

constexpr size_t kMostNodes = 1 << 21;

// Which entries of a dict are compared. From kGlobals on, there is a filter for each dict of globals.
enum Filter : uint16_t { kAllEntries, kNamedEntries, kAllButCaches, kOldEntries, kLoggerLevels, kGlobals };

// What a dict is to the object that it was reached from.
enum class Use : uint8_t { Container, Attributes, Namespace };

// Every nn.Module has these, and a forward hardly ever reads them.
bool is_bookkeeping(std::string_view name) {
  return is_one_of(name, {"_non_persistent_buffers_set", "_state_dict_hooks", "_state_dict_pre_hooks",
                          "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"});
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

}  // namespace

// Walks outwards from the roots and from the globals that the code names. It follows every attribute of an instance.
// Of a module or a class, which lead to most of the process, it follows only the names that the code used.
class SnapshotBuilder {
 public:
  SnapshotBuilder(Snapshot& snapshot, const CodeSet& code)
      : out_(snapshot), code_(code), names_(code.attribute_names()), model_names_(code.model_attribute_names()) {}

  void build(const std::vector<Root>& roots) {
    names_ |= set_of({"__getattr__", "__dir__", "__array_interface__"});  // C code looks these up
    if (names_.contains("warn")) names_.add("filters");
    if (names_.contains("apply")) names_ |= set_of({"forward", "setup_context"});  // of an autograd.Function
    out_.extras_ = {names_.contains("_version"), names_.contains("grad"),
                    names_.contains("_base") || names_.contains("is_leaf") || names_.contains("grad_fn")};
    py::set caches = set_of({"__slotnames__", "__warningregistry__"});
    if (!model_names_.contains("__annotations__")) caches.add("__annotations__");
    out_.filters_ = {{},
                     {names_},
                     {caches, NameFilter::Mode::Except},
                     {{}, NameFilter::Mode::Oldest},
                     {set_of({"level", "disabled", "parent", "manager", "_disable"})}};
    for (const Root& root : roots) follow(-1, root.object, {-1, py::str(root.name), true}, true);
    static PyTypeObject* const tensor = type_named("torch", "Tensor");  // which a factory can give from nothing
    follow(-1, as_object(tensor), {-1, py::str("Tensor"), true}, true);
    add_globals();
    // What the code names is visited first, so that an object counts as named if any way to it is.
    while ((!named_.empty() || !unnamed_.empty()) && out_.nodes_.size() < kMostNodes) {
      std::deque<Visit>& queue = named_.empty() ? unnamed_ : named_;
      const Visit next = std::move(queue.front());
      queue.pop_front();
      visit(next);
    }
    if (out_.nodes_.size() >= kMostNodes) {
      out_.objection_ = {"it can reach too many Python objects to guard", "Keep large data outside the model.", {}};
    }
    if (!out_.objection_) check_closures();
    for (const py::object& getter : code_.getters()) {
      if (py::object value = ask(getter)) out_.answers_.emplace_back(getter, std::move(value));
    }
    out_.watch_dicts();
  }

 private:
  struct Visit {
    PyObject* object;
    Snapshot::Origin origin;
    bool named;  // the code that ran used every attribute on the way to it
    Use use = Use::Container;
    int32_t holder = -1;
  };

  void add_globals() {
    std::vector<std::pair<PyObject*, py::set>> by_dict;
    const auto names_in = [&](PyObject* dict) -> py::set& {
      const auto found = std::find_if(by_dict.begin(), by_dict.end(), [&](const auto& e) { return e.first == dict; });
      return found != by_dict.end() ? found->second : by_dict.emplace_back(dict, py::set()).second;
    };
    static const py::handle builtins = py::module_::import("builtins").release();
    for (const CodeSet::Member& member : code_.members()) {
      member.collect(Role::Global, names_in(member.globals.ptr()));
      member.collect(Role::Global, names_in(PyModule_GetDict(builtins.ptr())));
      add_modules(names_in(PyImport_GetModuleDict()), member);
    }
    for (const auto& [dict, names] : by_dict) {
      out_.held_.push_back(borrowed(dict));
      out_.filters_.push_back({names});
      add_entries({dict, {-1, {}, false}, true, Use::Attributes}, out_.filters_.size() - 1);
    }
  }

  void follow(int32_t holder, PyObject* object, Snapshot::Origin origin, bool named, Use use = Use::Container) {
    if (!object || is_value(object) || out_.index_.contains(object)) return;
    (named ? named_ : unnamed_).push_back({object, std::move(origin), named, use, holder});
  }

  // C code can call a function that no name leads to. One that the call itself has made needs no guard.
  void check_closures() {
    for (const CodeSet::Member& member : code_.members()) {
      for (const py::handle constant : member.info->code.attr("co_consts")) known_code_.insert(constant.ptr());
    }
    for (const CodeSet::Member& member : code_.members()) {
      const py::object& code = member.info->code;
      if (!member.info->is_model || known_code_.contains(code.ptr())) continue;
      for (const py::handle variable : code.attr("co_freevars")) {
        if (text_of(variable.ptr()) == "__class__") continue;
        out_.objection_ = {"it runs " + std::string(text_of(code.attr("co_qualname").ptr())) +
                               ", a closure that it reaches where respool cannot look",
                           "Call it by a name, or pass what it needs as an argument.",
                           {-1, member.info->file, code.attr("co_firstlineno").cast<int>()}};
        return;
      }
    }
  }

  // Adds a node, and returns its index. What it read stays in `reading_`.
  int32_t add_node(const Visit& at, Kind kind, Facet facet, size_t filter = kAllEntries) {
    read_facet(at.object, kind, facet, out_.filters_[filter], out_.extras_, reading_);
    const auto size = [](const auto& items) { return static_cast<uint32_t>(items.size()); };
    out_.nodes_.push_back({at.object, Py_TYPE(at.object), 0, at.holder, size(out_.objects_),
                           size(out_.objects_) + size(reading_.objects), size(out_.words_),
                           size(out_.words_) + size(reading_.words), static_cast<uint16_t>(filter), kind, facet});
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
    const Kind kind = kind_of(method);
    return kind != Kind::Token && kind != Kind::Opaque;
  }

  void add_entries(const Visit& at, size_t filter) {
    const int32_t node = add_node(at, Kind::Dict, Facet::Entries, filter);
    for (size_t i = 0; i < reading_.objects.size(); i += 2) {
      PyObject* key = reading_.objects[i];
      PyObject* value = reading_.objects[i + 1];
      const bool is_plain_key = is_value(key);
      if (!is_plain_key) follow(node, key, {node, {}, false}, at.named);
      if (at.use == Use::Container || !PyUnicode_CheckExact(key)) {
        follow(node, value, {node, is_plain_key ? borrowed(key) : py::ellipsis(), false}, at.named);
        continue;
      }
      const std::string_view name = text_of(key);
      const bool used = filter >= kGlobals || has_name(names_, key);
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
    if (PyODict_Check(at.object) && PyDict_GET_SIZE(at.object) > 1) add_node(at, Kind::Dict, Facet::Order);
    if (is_defaultdict(at.object)) add_contents(at, Kind::Dict);
  }

  int32_t add_slots(const Visit& at, Kind kind) {
    const int32_t node = add_node(at, kind, Facet::Attributes);
    for_each_slot(at.object, [&](const char* name, PyObject* value) {
      follow(node, value, {node, py::str(name), true}, at.named && names_.contains(name));
    });
    return node;
  }

  void add_attributes(const Visit& at, Kind kind) {
    const int32_t node = add_slots(at, kind);
    PyObject* dict = dict_of(at.object);
    // A logger leads to every other logger and its streams. Only whether it would emit matters.
    if (dict && is_logging_type(Py_TYPE(at.object)))
      return add_entries({dict, {node, {}, false}, false, Use::Attributes, node}, kLoggerLevels);
    follow(node, dict, {node, {}, false}, at.named, Use::Attributes);
  }

  void add_fields(const Visit& at, Kind kind) {
    const std::vector<Field> fields = named_fields(at.object, kind, names_);
    if (fields.empty()) return;
    const int32_t node = add_node(at, kind, Facet::Fields, kNamedEntries);
    for (const auto& [name, slot] : fields) {
      const bool by_model = model_names_.contains(name);
      // `inspect.signature` names these two, which lead to most of the process.
      if (!by_model && is_one_of(name, {"__globals__", "__annotations__"})) continue;
      follow(node, *slot, {node, py::str(name), true}, at.named && by_model);
    }
  }

  void add_token(const Visit& at) {
    out_.held_.push_back(borrowed(at.object));
    if (!is_one_of(Py_TYPE(at.object)->tp_name, {"operator.itemgetter", "numpy.ufunc"})) return;
    // These use objects that they do not show: a key, or the function of `frompyfunc`.
    for (PyObject* hidden : PyObject_IS_GC(at.object) ? held_by(at.object) : std::vector<PyObject*>()) {
      out_.held_.push_back(borrowed(hidden));
      follow(-1, hidden, at.origin, at.named);
    }
  }

  void add_function(const Visit& at) {
    const auto* function = reinterpret_cast<PyFunctionObject*>(at.object);
    const bool ran = code_.ran(function->func_code);
    const int32_t node = add_node(at, Kind::Function, ran ? Facet::Contents : Facet::Attributes);
    follow(node, function->func_dict, {node, {}, false}, at.named || ran, Use::Attributes);
    if (!ran) return;
    out_.held_.push_back(borrowed(function->func_code));
    known_code_.insert(function->func_code);
    const py::object variables = borrowed(function->func_code).attr("co_freevars");
    for (size_t i = 2; i < reading_.objects.size(); ++i) {
      const py::object label = i < kFirstCell ? py::str("defaults") : py::object(variables[py::int_(i - kFirstCell)]);
      follow(node, reading_.objects[i], {i < kFirstCell ? node : -1, label, true}, true);
    }
  }

  int32_t add_contents(const Visit& at, Kind kind) {
    const int32_t node = add_node(at, kind, Facet::Contents);
    if (!reading_.readable) {
      object_to(at, node, std::string("a ") + Py_TYPE(at.object)->tp_name + " whose state respool cannot read");
    }
    out_.has_buffers_ |= kind == Kind::Bytes;
    const bool has_positions = kind == Kind::List || kind == Kind::Tuple;
    const bool calls_from_c = kind == Kind::Holder || kind == Kind::Dict;
    for (size_t i = 0; i < reading_.objects.size(); ++i) {
      PyObject* item = reading_.objects[i];
      // The tracer does not see what a partial calls.
      if (calls_from_c && objection_to(item))
        object_to(at, node, "which calls a C function that respool cannot see into");
      follow(node, item, {node, has_positions ? py::int_(i) : py::object(), false}, at.named,
             kind == Kind::Tensor ? Use::Attributes : Use::Container);
    }
    return node;
  }

  void object_to(const Visit& at, int32_t node, const std::string& what) {
    if (!at.named || out_.objection_) return;
    py::object name;
    const std::string path = out_.path_of(node, &name);
    out_.objection_ = {"it uses " + path + ", " + what, "Pass what the forward needs from it as an argument.",
                       name ? code_.find(name.ptr()) : Site{}};
  }

  // The tracer judges the calls of C functions that Python makes. That leaves those that are handed to `map` or
  // `partial`, and the object of a bound one, such as a list's `append`.
  void add_builtin(const Visit& at) {
    PyObject* self = reinterpret_cast<PyCFunctionObject*>(at.object)->m_self;
    const Kind kind = self ? kind_of(self) : Kind::Token;
    const int32_t node = kind == Kind::Token || kind == Kind::Module || kind == Kind::Opaque
                             ? add_node(at, Kind::Builtin, Facet::Contents)
                             : add_contents(at, Kind::Builtin);
    if (reaches_the_world(at.object)) object_to(at, node, "which reads or changes what respool cannot see");
  }

  void add_namespace(const Visit& at, Kind kind) {
    const int32_t node = add_contents(at, kind);
    PyObject* dict =
        kind == Kind::Class ? reinterpret_cast<PyTypeObject*>(at.object)->tp_dict : PyModule_GetDict(at.object);
    // Torch and the standard library rebind their own globals as they please.
    const std::string file(kind == Kind::Module ? text_of(PyDict_GetItemString(dict, "__file__")) : "");
    const bool is_stable = kind == Kind::Class || (!file.empty() && !is_library(file));
    add_entries({dict, {node, {}, false}, at.named, Use::Namespace, node}, is_stable ? kAllButCaches : kNamedEntries);
  }

  // An lru_cache may grow, but what it held must still be there.
  void add_memo(const Visit& at) {
    out_.held_.push_back(borrowed(at.object));
    if (PyObject* function = dict_of(at.object) ? PyDict_GetItemString(dict_of(at.object), "__wrapped__") : nullptr) {
      out_.held_.push_back(borrowed(function));
      follow(-1, function, at.origin, at.named);
    }
    const MemoContents memo = memo_of(at.object);
    if (!memo.table) return;
    const int32_t node = add_node({memo.table, at.origin, false}, Kind::Dict, Facet::Entries, kOldEntries);
    for (PyObject* link : memo.links) out_.held_.push_back(borrowed(link));
    for (PyObject* result : memo.results) follow(node, result, {node, py::ellipsis(), false}, at.named);
  }

  void visit(const Visit& at) {
    PyObject* object = at.object;
    if (!out_.index_.emplace(object, out_.index_.size()).second) return;
    const Kind kind = kind_of(object);
    const auto first_node = static_cast<int32_t>(out_.nodes_.size());
    const bool is_instance = has_attributes(object, kind) && !is_hook_table(object, at.origin.label);
    if (is_instance && kind != Kind::Tensor) {
      add_attributes(at, kind);
    } else if (has_slots(object)) {
      add_slots(at, kind);  // its dict is among its contents
    }
    switch (kind) {
      case Kind::Value:
      case Kind::Plain:
        break;
      case Kind::Token:
        add_token(at);
        break;
      case Kind::Memo:
        add_memo(at);
        break;
      case Kind::Dict:
        add_dict(at);
        break;
      case Kind::Function:
        add_function(at);
        break;
      case Kind::Builtin:
        add_builtin(at);
        break;
      case Kind::Class:
      case Kind::Module:
        add_namespace(at, kind);
        break;
      default:
        add_contents(at, kind);
    }
    add_fields(at, kind);
    if (kind == Kind::Tensor) out_.storages_.emplace(storage_identity(object), object);
    if (kind == Kind::Generator) out_.generators_.insert(generator_identity(object));
    PyTypeObject* type = Py_TYPE(object);
    if (is_instance || (kind != Kind::Token && kind != Kind::Opaque && native_base(type) != type)) {
      follow(first_node, as_object(type), {-1, py::str(type->tp_name), true}, at.named);
    }
  }

  Snapshot& out_;
  const CodeSet& code_;
  py::set names_;
  py::set model_names_;
  std::deque<Visit> named_;
  std::deque<Visit> unnamed_;
  std::unordered_set<PyObject*> known_code_;  // of the functions that are guarded, or made by the code that ran
  Reading reading_;
};

Snapshot::Snapshot(const std::vector<Root>& roots, const CodeSet& code) { SnapshotBuilder(*this, code).build(roots); }

}  // namespace respool

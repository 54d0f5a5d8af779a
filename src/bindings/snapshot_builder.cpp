#include <algorithm>
#include <deque>

#include "bindings/builtin_rules.h"
#include "bindings/snapshot.h"
#include "tape/names.h"

namespace respool {
namespace {

using Role = CodeInfo::Use::Role;

constexpr size_t kMostNodes = 1 << 21;
constexpr Py_ssize_t kLongestName = 64;
constexpr uint16_t kAllEntries = 0;  // indices of filters
constexpr uint16_t kModuleEntries = 1;
constexpr uint16_t kClassEntries = 2;

// Every nn.Module has these, and a forward hardly ever reads them.
bool is_bookkeeping(std::string_view name) {
  return is_one_of(name, {"_non_persistent_buffers_set", "_state_dict_hooks", "_state_dict_pre_hooks",
                          "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"});
}

// The entries of these are attributes of the module, and users know them as such.
bool holds_attributes(std::string_view name) { return is_one_of(name, {"_modules", "_parameters", "_buffers"}); }

}  // namespace

// Walks outwards from the roots and from the globals that the code names. It follows every attribute of an instance,
// since code can compute a name. Of a module or a class it follows the names that the code or the state spells out.
class SnapshotBuilder {
 public:
  SnapshotBuilder(Snapshot& snapshot, const CodeSet& code) : out_(snapshot), code_(code) {
    for (const CodeSet::Member& member : code.members()) member.collect(Role::Attribute, code_names_);
    names_ = code_names_.attr("copy")();
  }

  void build(const std::vector<Snapshot::Root>& roots) {
    do {
      out_ = Snapshot();
      out_.extras_ = {code_names_.contains("_version"), code_names_.contains("grad")};
      const py::object names = owned(PyFrozenSet_New(names_.ptr()));
      out_.filters_ = {{}, {names}, {names, true}};
      for (const Snapshot::Root& root : roots) named_.push_back({root.object, {-1, py::str(root.name), true}, true});
      add_globals();
      drain();
    } while (names_more_entries());
    out_.watch_dicts();
  }

 private:
  struct Visit {
    PyObject* object;
    Snapshot::Origin origin;
    bool named;                  // the code that ran spells out every attribute on the way to it
    bool is_attributes = false;  // it is a dict whose keys are attribute names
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
      py::set imports;
      py::set attributes;
      member.collect(Role::Import, imports);
      member.collect(Role::Attribute, attributes);
      py::set& modules = names_in(PyImport_GetModuleDict());
      for (const py::handle name : imports) add_import(modules, name, member.globals);
      if (attributes.contains("modules")) member.collect(Role::Attribute, modules);  // sys.modules["name"]
    }
    for (const auto& [dict, names] : by_dict) {
      out_.kept_.push_back(borrowed(dict));
      out_.filters_.push_back({names});
      add_entries({dict, {-1, {}, false}, true, true}, out_.filters_.size() - 1);
    }
  }

  // The name may be relative to any package around the code.
  static void add_import(py::set& modules, const py::handle& name, const py::object& globals) {
    const std::string written(text_of(name.ptr()));
    modules.add(name);
    modules.add(py::str(written.substr(0, written.find('.'))));
    std::string package(text_of(PyDict_GetItemString(globals.ptr(), "__package__")));
    for (; !package.empty(); package.resize(package.rfind('.') == std::string::npos ? 0 : package.rfind('.'))) {
      modules.add(py::str(written.empty() ? package : std::string(package).append(".").append(written)));
    }
  }

  // What the code names is visited first, so that an object counts as named if any way to it is.
  void drain() {
    while (!named_.empty() || !unnamed_.empty()) {
      std::deque<Visit>& queue = named_.empty() ? unnamed_ : named_;
      const Visit next = std::move(queue.front());
      queue.pop_front();
      if (out_.nodes_.size() < kMostNodes) {
        visit(next);
      } else if (!out_.objection_) {
        out_.objection_ = {"it can reach too many Python objects to guard", "Keep large data outside the model.", {}};
      }
    }
  }

  // A string in the state may be what getattr is given, so it can widen what was followed.
  bool names_more_entries() const {
    const py::object& before = out_.filters_[kModuleEntries].names;
    if (py::len(names_) == py::len(before)) return false;
    const py::object added = names_ - before;
    return std::any_of(out_.nodes_.begin(), out_.nodes_.end(), [&](const Snapshot::Node& node) {
      if (node.filter != kModuleEntries && node.filter != kClassEntries) return false;
      return std::any_of(added.begin(), added.end(),
                         [&](py::handle n) { return PyDict_Contains(node.object, n.ptr()) == 1; });
    });
  }

  void follow(PyObject* object, Snapshot::Origin origin, bool named, bool is_attributes = false) {
    if (!object) return;
    if (PyUnicode_CheckExact(object) && PyUnicode_GET_LENGTH(object) <= kLongestName &&
        PyUnicode_IsIdentifier(object)) {
      names_.add(py::handle(object));
    }
    if (is_value(object) || out_.index_.contains(object)) return;
    (named ? named_ : unnamed_).push_back({object, std::move(origin), named, is_attributes});
  }

  // Adds a node, and returns its index. What it read stays in `reading_`.
  int32_t add_node(const Visit& at, Kind kind, Facet facet, size_t filter = kAllEntries) {
    read_facet(at.object, kind, facet, out_.filters_[filter], out_.extras_, reading_);
    const auto size = [](const auto& items) { return static_cast<uint32_t>(items.size()); };
    out_.nodes_.push_back({at.object, Py_TYPE(at.object), 0, size(out_.objects_),
                           size(out_.objects_) + size(reading_.objects), size(out_.words_),
                           size(out_.words_) + size(reading_.words), static_cast<uint16_t>(filter), kind, facet});
    out_.origins_.push_back(at.origin);
    out_.words_.insert(out_.words_.end(), reading_.words.begin(), reading_.words.end());
    for (PyObject* object : reading_.objects) {
      out_.objects_.push_back(object);
      out_.by_value_.push_back(object && is_value(object));
      if (out_.by_value_.back()) out_.kept_.push_back(borrowed(object));
    }
    return static_cast<int32_t>(out_.nodes_.size()) - 1;
  }

  void add_entries(const Visit& at, size_t filter) {
    const int32_t node = add_node(at, Kind::Dict, Facet::Entries, filter);
    for (size_t i = 0; i < reading_.objects.size(); i += 2) {
      PyObject* key = reading_.objects[i];
      PyObject* value = reading_.objects[i + 1];
      const bool is_plain_key = is_value(key);
      if (!is_plain_key) follow(key, {node, {}, false}, at.named);
      if (!at.is_attributes || !PyUnicode_CheckExact(key)) {
        follow(value, {node, is_plain_key ? borrowed(key) : py::ellipsis(), false}, at.named);
        continue;
      }
      const std::string_view name = text_of(key);
      const bool spelled = filter > kClassEntries || has_name(code_names_, key) || PyUnicode_IsIdentifier(key) == 0;
      if (!spelled && is_bookkeeping(name)) continue;
      // The interpreter calls special methods by itself. Other special attributes count only if they are named.
      const bool is_special = filter == kClassEntries && name.starts_with("__") && !has_name(names_, key);
      if (is_special && kind_of(value) != Kind::Function && kind_of(value) != Kind::Holder) continue;
      const bool is_part = is_module_type(Py_TYPE(value));
      follow(value, {node, holds_attributes(name) ? py::object() : borrowed(key), true},
             at.named && (spelled || is_special || is_part), holds_attributes(name) && PyDict_Check(value));
    }
  }

  void add_dict(const Visit& at) {
    if (at.object == PyImport_GetModuleDict()) return;  // add_globals has the part that counts
    add_entries(at, kAllEntries);
    if (PyODict_Check(at.object) && PyDict_GET_SIZE(at.object) > 1) add_node(at, Kind::Dict, Facet::Order);
    if (is_defaultdict(at.object)) add_contents(at, Kind::Dict);
  }

  void add_attributes(const Visit& at, Kind kind) {
    const int32_t node = add_node(at, kind, Facet::Attributes);
    follow(reading_.objects[0], {node, {}, false}, at.named, true);
    for_each_slot(at.object, [&](const char* name, PyObject* value) {
      follow(value, {node, py::str(name), true}, at.named && code_names_.contains(name));
    });
  }

  void add_function(const Visit& at) {
    const auto* function = reinterpret_cast<PyFunctionObject*>(at.object);
    const bool ran = code_.ran(function->func_code);
    if (!ran && !function->func_dict) return;
    const int32_t node = add_node(at, Kind::Function, Facet::Contents);
    out_.kept_.push_back(borrowed(function->func_code));
    follow(function->func_dict, {node, {}, false}, at.named || ran, true);
    if (!ran) return;
    const py::object variables = borrowed(function->func_code).attr("co_freevars");
    for (size_t i = 2; i < reading_.objects.size(); ++i) {
      const py::object label = i < kFirstCell ? py::str("defaults") : py::object(variables[py::int_(i - kFirstCell)]);
      follow(reading_.objects[i], {i < kFirstCell ? node : -1, label, true}, true);
    }
  }

  int32_t add_contents(const Visit& at, Kind kind) {
    const int32_t node = add_node(at, kind, Facet::Contents);
    if (!reading_.readable)
      object_to(at, node, std::string("a ") + Py_TYPE(at.object)->tp_name + " whose state respool cannot read");
    const bool has_positions = kind == Kind::List || kind == Kind::Tuple;
    const bool calls_from_c = kind == Kind::Holder || kind == Kind::Dict;
    for (size_t i = 0; i < reading_.objects.size(); ++i) {
      PyObject* item = reading_.objects[i];
      // The tracer does not see what a partial calls.
      if (calls_from_c && objection_to(item))
        object_to(at, node, "which calls a C function that respool cannot see into");
      follow(item, {node, has_positions ? py::int_(i) : py::object(), false}, at.named, kind == Kind::Tensor);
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

  void visit(const Visit& at) {
    PyObject* object = at.object;
    if (!out_.index_.emplace(object, out_.index_.size()).second) return;
    const Kind kind = kind_of(object);
    if (kind != Kind::Tensor && has_attributes(object, kind)) add_attributes(at, kind);
    switch (kind) {
      case Kind::Value:
      case Kind::Plain:
        break;
      case Kind::Token:
        out_.kept_.push_back(borrowed(object));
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
    if (kind == Kind::Tensor) out_.storages_.emplace(storage_identity(object), object);
    if (kind == Kind::Generator) out_.generators_.insert(generator_identity(object));
    PyTypeObject* type = Py_TYPE(object);
    if (!(type->tp_flags & Py_TPFLAGS_IMMUTABLETYPE) && kind != Kind::Opaque && has_methods_that_matter(object, kind)) {
      follow(as_object(type), {-1, py::str(type->tp_name), true}, at.named);
    }
  }

  static bool has_methods_that_matter(PyObject* object, Kind kind) {
    return kind != Kind::Token || has_attributes(object, kind);
  }

  // The tracer judges calls of C functions. What is left is the object of a bound one, such as a list's `append`.
  void add_builtin(const Visit& at) {
    PyObject* self = reinterpret_cast<PyCFunctionObject*>(at.object)->m_self;
    const Kind kind = self ? kind_of(self) : Kind::Token;
    if (kind == Kind::Token || kind == Kind::Module || kind == Kind::Opaque)
      return out_.kept_.push_back(borrowed(at.object));
    add_contents(at, Kind::Builtin);
  }

  void add_namespace(const Visit& at, Kind kind) {
    const int32_t node = add_contents(at, kind);
    PyObject* dict =
        kind == Kind::Class ? reinterpret_cast<PyTypeObject*>(at.object)->tp_dict : PyModule_GetDict(at.object);
    add_entries({dict, {node, {}, false}, at.named, true}, kind == Kind::Class ? kClassEntries : kModuleEntries);
  }

  Snapshot& out_;
  const CodeSet& code_;
  py::set code_names_;
  py::set names_;  // those, and the strings in the state
  std::deque<Visit> named_;
  std::deque<Visit> unnamed_;
  Reading reading_;
};

Snapshot::Snapshot(const std::vector<Root>& roots, const CodeSet& code) { SnapshotBuilder(*this, code).build(roots); }

}  // namespace respool

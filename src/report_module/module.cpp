// respool._report: src/report for Python. It uses only the stable ABI, so it loads without torch into any Python.

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <concepts>
#include <memory>

#include "report/analysis/diff.h"
#include "report/compile/generated_code.h"
#include "report/compile/log.h"
#include "report/compile/records.h"
#include "report/compile/writers.h"
#include "report/io/error.h"
#include "report/readers/capture.h"
#include "report/readers/load.h"
#include "report/writers/writers.h"

namespace respool::report {
namespace {

constexpr const char* kCapsule = "respool._report.Report";
PyObject* error_type = nullptr;

// A file or a path need not be UTF-8.
PyObject* to_python(std::string_view text) { return PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "replace"); }
PyObject* to_python(const Comparison& result) {
  return Py_BuildValue("NN", to_python(result.text), PyBool_FromLong(result.failed));
}
const Report* report_in(PyObject* capsule) { return static_cast<Report*>(PyCapsule_GetPointer(capsule, kCapsule)); }
PyObject* to_python(Report report) {
  return PyCapsule_New(new Report(std::move(report)), kCapsule, [](PyObject* capsule) { delete report_in(capsule); });
}

constexpr const char* kCompilesCapsule = "respool._report.Compiles";
const Compiles* compiles_in(PyObject* capsule) {
  return static_cast<Compiles*>(PyCapsule_GetPointer(capsule, kCompilesCapsule));
}
PyObject* to_python(Compiles compiles) {
  return PyCapsule_New(new Compiles(std::move(compiles)), kCompilesCapsule,
                       [](PyObject* capsule) { delete compiles_in(capsule); });
}
PyObject* to_python(std::same_as<bool> auto flag) { return PyBool_FromLong(flag); }

template <typename Body>
PyObject* without_gil(Body&& body) {
  try {
    std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> thread(PyEval_SaveThread(), PyEval_RestoreThread);
    auto result = body();
    thread.reset();
    return to_python(std::move(result));
  } catch (const Error& error) {
    PyObject* message = to_python(error.what());
    if (message) PyErr_SetObject(error_type, message);
    Py_XDECREF(message);
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

bool take_paths(PyObject* list, std::vector<std::string>& paths) {
  for (Py_ssize_t i = 0; i < PyList_Size(list); ++i) {
    const char* path = nullptr;
    if (!PyArg_Parse(PyList_GetItem(list, i), "y", &path)) return false;
    paths.emplace_back(path);
  }
  return true;
}

PyObject* load_files(PyObject*, PyObject* args) {
  PyObject* list = nullptr;
  const char* start = nullptr;
  const char* end = nullptr;
  int ignore = 0, tracing = 0, merge = 0, host = 0, first = 0, last = 0, depth = 0;
  if (!PyArg_ParseTuple(args, "O!yyppppiii", &PyList_Type, &list, &start, &end, &ignore, &tracing, &merge, &host,
                        &first, &last, &depth)) {
    return nullptr;
  }
  std::vector<std::string> paths;
  if (!take_paths(list, paths)) return nullptr;
  return without_gil([&] {
    return load(paths, {start, end, ignore != 0, tracing != 0, merge != 0, host != 0, first, last, depth});
  });
}

PyObject* assemble_capture(PyObject*, PyObject* args) {
  const char* path = nullptr;
  return PyArg_ParseTuple(args, "y", &path) ? without_gil([&] { return assemble(path); }) : nullptr;
}

std::string write_as(std::string_view format, const Report& report, const Layout& layout) {
  if (format == "json") return write_json(report);
  if (format == "csv") return write_csv(report, layout);
  if (format == "trace") return write_perfetto(report);
  if (format == "html") return write_html(report);
  return write_text(report, layout, format == "md");
}

PyObject* render(PyObject*, PyObject* args) {
  PyObject* capsule = nullptr;
  const char* format = nullptr;
  double min_percentage = 0;
  int grouping = 0, signposts = 0, is_full = 0;
  if (!PyArg_ParseTuple(args, "Osdipp", &capsule, &format, &min_percentage, &grouping, &signposts, &is_full))
    return nullptr;
  const Report* report = report_in(capsule);
  if (!report) return nullptr;
  return without_gil([&] {
    return write_as(format, *report, {min_percentage, static_cast<Grouping>(grouping), signposts != 0, is_full != 0});
  });
}

// A negative limit is none.
PyObject* diff(PyObject*, PyObject* args) {
  PyObject* first = nullptr;
  PyObject* second = nullptr;
  double limit = 0, min_percentage = 0;
  if (!PyArg_ParseTuple(args, "OOdd", &first, &second, &limit, &min_percentage)) return nullptr;
  const Report* before = report_in(first);
  const Report* after = before ? report_in(second) : nullptr;
  if (!after) return nullptr;
  return without_gil(
      [&] { return compare(*before, *after, limit < 0 ? std::nullopt : std::optional(limit), min_percentage); });
}

PyObject* is_compile_log(PyObject*, PyObject* args) {
  const char* path = nullptr;
  if (!PyArg_ParseTuple(args, "y", &path)) return nullptr;
  return without_gil([&] {
    InputFile source(path);
    return starts_as_compile_log(source);
  });
}

// The warnings are one to a line.
PyObject* read_logs(PyObject*, PyObject* args) {
  PyObject* list = nullptr;
  const char* warnings = nullptr;
  std::vector<std::string> paths;
  if (!PyArg_ParseTuple(args, "O!y", &PyList_Type, &list, &warnings) || !take_paths(list, paths)) return nullptr;
  return without_gil([&] {
    Compiles compiles = read_compile_logs(paths);
    for (const std::string_view warning : lines_of(warnings)) compiles.warnings.emplace_back(warning);
    return compiles;
  });
}

PyObject* render_compiles(PyObject*, PyObject* args) {
  PyObject* capsule = nullptr;
  const char* name = nullptr;
  const Compiles* compiles = PyArg_ParseTuple(args, "Os", &capsule, &name) ? compiles_in(capsule) : nullptr;
  if (!compiles) return nullptr;
  return without_gil([&] {
    const std::string_view format = name;
    if (format == "json") return compiles_as_json(*compiles);
    return format == "html" ? compiles_as_html(*compiles, false) : compiles_as_text(*compiles, format == "md");
  });
}

PyObject* write_folder(PyObject*, PyObject* args) {
  PyObject* capsule = nullptr;
  const char* folder = nullptr;
  const Compiles* compiles = PyArg_ParseTuple(args, "Oy", &capsule, &folder) ? compiles_in(capsule) : nullptr;
  return compiles ? without_gil([&] { return write_compiles(*compiles, folder); }) : nullptr;
}

PyObject* find_launches(PyObject*, PyObject* args) {
  const char* source = nullptr;
  const char* nodes = nullptr;
  const char* lowering = nullptr;
  if (!PyArg_ParseTuple(args, "sss", &source, &nodes, &lowering)) return nullptr;
  return without_gil([&] { return launches_as_json(source, nodes, lowering); });
}

}  // namespace
}  // namespace respool::report

PyMODINIT_FUNC PyInit__report() {
  using namespace respool::report;
  static PyMethodDef methods[] = {{"load", load_files, METH_VARARGS, nullptr},
                                  {"assemble", assemble_capture, METH_VARARGS, nullptr},
                                  {"render", render, METH_VARARGS, nullptr},
                                  {"diff", diff, METH_VARARGS, nullptr},
                                  {"is_compile_log", is_compile_log, METH_VARARGS, nullptr},
                                  {"read_compile_logs", read_logs, METH_VARARGS, nullptr},
                                  {"render_compiles", render_compiles, METH_VARARGS, nullptr},
                                  {"write_compiles", write_folder, METH_VARARGS, nullptr},
                                  {"find_launches", find_launches, METH_VARARGS, nullptr},
                                  {}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "respool._report", nullptr, -1, methods};
  PyObject* module = PyModule_Create(&definition);
  error_type = module ? PyErr_NewException("respool._report.Error", nullptr, nullptr) : nullptr;
  if (error_type && PyModule_AddObjectRef(module, "Error", error_type) == 0) return module;
  Py_XDECREF(module);
  return nullptr;
}

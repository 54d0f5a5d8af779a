# The readers and writers of reports, and the Python extension around them. Neither needs torch.

if(RESPOOL_SANITIZE AND NOT RESPOOL_FUZZ)
  return()
endif()

find_package(ZLIB QUIET)
if(NOT ZLIB_FOUND)
  message(STATUS "zlib is not installed (Debian: zlib1g-dev): fetching it")
  enable_language(C)
  FetchContent_Declare(zlib
    URL https://github.com/madler/zlib/releases/download/v1.3.1/zlib-1.3.1.tar.gz
    URL_HASH SHA256=9a93b2b7dfdac77ceba5a558a580e74667dd6fede4585b91eefb60f03b72df23
    SOURCE_SUBDIR doc)  # which has no CMakeLists.txt: zlib's own would install it
  FetchContent_MakeAvailable(zlib)
  file(GLOB zlib_sources ${zlib_SOURCE_DIR}/*.c)
  add_library(respool_zlib STATIC ${zlib_sources})
  target_compile_definitions(respool_zlib PRIVATE HAVE_UNISTD_H)
  target_include_directories(respool_zlib SYSTEM PUBLIC ${zlib_SOURCE_DIR})
  add_library(ZLIB::ZLIB ALIAS respool_zlib)
endif()

set(page ${PROJECT_SOURCE_DIR}/src/report/page/page)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${page}.html ${page}.css ${page}.js)
file(READ ${page}.html page_text)
file(READ ${page}.css page_style)
file(READ ${page}.js page_script)
string(CONFIGURE "${page_text}" page_text @ONLY)
file(CONFIGURE OUTPUT generated/report_page.inc CONTENT [[R"page(@page_text@)page"]] @ONLY)

file(GLOB_RECURSE report_sources CONFIGURE_DEPENDS src/report/*.cpp)
add_library(respool_report STATIC ${report_sources})
respool_group_by_folder(respool_report ${report_sources})
respool_use_simdjson(respool_report)
target_include_directories(respool_report PUBLIC src PRIVATE ${PROJECT_BINARY_DIR}/generated)
target_link_libraries(respool_report PRIVATE fmt::fmt-header-only ZLIB::ZLIB)

if(RESPOOL_FUZZ)
  target_compile_options(respool_report PRIVATE -fsanitize=fuzzer-no-link)
  add_executable(respool_fuzz_report tests/fuzz/report_fuzzer.cpp)
  target_include_directories(respool_fuzz_report PRIVATE tests)
  target_link_libraries(respool_fuzz_report PRIVATE -fsanitize=fuzzer respool_report)
  respool_use_simdjson(respool_fuzz_report)
  return()
endif()
# A folder compiled as one file reaches GCC's limit on inlining before it gets to simdjson's accessors.
target_compile_options(respool_report PRIVATE -O2 $<$<CXX_COMPILER_ID:GNU>:--param=inline-unit-growth=200>)
if(NOT RESPOOL_BUILD_ENGINE AND NOT SKBUILD)
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
Python_add_library(_report MODULE src/report_module/module.cpp)
target_compile_definitions(_report PRIVATE Py_LIMITED_API=0x030b0000)
target_link_options(_report PRIVATE -Wl,--exclude-libs,ALL)
target_link_libraries(_report PRIVATE respool_report ${RESPOOL_RUNTIME_LIBRARIES})
set_target_properties(_report PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN;$ORIGIN/carried")
if(TARGET _engine)
  add_dependencies(_engine _report)
endif()

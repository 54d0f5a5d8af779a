cmake_minimum_required(VERSION 3.22)
project(respool LANGUAGES CXX)

option(RESPOOL_SANITIZE "Build the core and its tests under ASan and UBSan, without the engine" OFF)
option(RESPOOL_BUILD_ENGINE "Build the engine, which needs torch in Python_EXECUTABLE's environment" ON)
option(RESPOOL_UNITY "Compile each folder of the engine as one file, which reads torch's headers once" ON)
option(RESPOOL_FUZZ "As RESPOOL_SANITIZE, and build the libFuzzer target; needs clang" OFF)
if(SKBUILD)
  option(RESPOOL_BUILD_TESTS "Build the C++ tests" OFF)
else()
  option(RESPOOL_BUILD_TESTS "Build the C++ tests" ON)
endif()

include(cmake/toolchain.cmake)
include(cmake/dependencies.cmake)

# The core: everything that needs neither torch nor Python.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS
  src/tape/*.cpp src/cuda/*.cpp src/kernels/*.cpp src/plan/*.cpp src/weights/*.cpp)
add_library(respool_core STATIC ${core_sources})
respool_use_simdjson(respool_core)
target_include_directories(respool_core PUBLIC src)
target_compile_options(respool_core PUBLIC ${RESPOOL_FLOAT_FLAGS})
target_link_libraries(respool_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS} PRIVATE fmt::fmt-header-only)

include(cmake/engine.cmake)

if(RESPOOL_BUILD_TESTS)
  enable_testing()
  include(GoogleTest)
  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS tests/cpp/*.cpp)
  add_executable(respool_tests ${test_sources})
  target_link_libraries(respool_tests PRIVATE respool_core fmt::fmt-header-only GTest::gmock GTest::gtest_main)
  gtest_discover_tests(respool_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
endif()

if(RESPOOL_FUZZ)
  file(GLOB reader_sources CONFIGURE_DEPENDS src/weights/*.cpp)
  add_executable(respool_fuzz_reader tests/fuzz/reader_fuzzer.cpp ${reader_sources})
  respool_use_simdjson(respool_fuzz_reader)
  target_include_directories(respool_fuzz_reader PRIVATE src tests)
  target_compile_options(respool_fuzz_reader PRIVATE -fsanitize=fuzzer)
  target_link_libraries(respool_fuzz_reader PRIVATE -fsanitize=fuzzer Threads::Threads fmt::fmt-header-only)
endif()

if(SKBUILD)
  include(cmake/wheel.cmake)
endif()

# Each dependency comes from the system when it is there, else from a release pinned by hash.

include(FetchContent)
if(POLICY CMP0135)
  cmake_policy(SET CMP0135 NEW)
endif()

find_package(Threads REQUIRED)

find_package(fmt 8 QUIET)
if(NOT fmt_FOUND)
  message(STATUS "fmt is not installed (Debian: libfmt-dev): fetching it")
  set(FMT_INSTALL OFF)
  set(FMT_SYSTEM_HEADERS ON)
  FetchContent_Declare(fmt
    URL https://github.com/fmtlib/fmt/releases/download/10.2.1/fmt-10.2.1.zip
    URL_HASH SHA256=312151a2d13c8327f5c9c586ac6cf7cddc1658e8f53edae0ec56509c8fa516c9)
  FetchContent_MakeAvailable(fmt)
  set_target_properties(fmt PROPERTIES EXCLUDE_FROM_ALL ON)  # only its headers are used
endif()

find_package(simdjson CONFIG QUIET)
if(simdjson_FOUND)
  get_target_property(simdjson_type simdjson::simdjson TYPE)
  get_target_property(simdjson_file simdjson::simdjson LOCATION)
  file(REAL_PATH ${simdjson_file} simdjson_file)
  set(simdjson_name libsimdjson.a)
  if(simdjson_type STREQUAL SHARED_LIBRARY)
    get_target_property(simdjson_configurations simdjson::simdjson IMPORTED_CONFIGURATIONS)
    list(GET simdjson_configurations 0 simdjson_configuration)
    get_target_property(simdjson_name simdjson::simdjson IMPORTED_SONAME_${simdjson_configuration})
  endif()
  # Distributions build simdjson as a shared library only. So the package carries a copy.
  configure_file(${simdjson_file} ${simdjson_name} COPYONLY)
  set(RESPOOL_CARRIED_LIBRARIES ${PROJECT_BINARY_DIR}/${simdjson_name})
else()
  message(STATUS "simdjson is not installed (Debian: libsimdjson-dev): fetching it")
  FetchContent_Declare(simdjson
    URL https://github.com/simdjson/simdjson/archive/refs/tags/v3.10.1.tar.gz
    URL_HASH SHA256=1e8f881cb2c0f626c56cd3665832f1e97b9d4ffc648ad9e1067c134862bba060
    SOURCE_SUBDIR include)  # which has no CMakeLists.txt: its one source file is compiled into the core
  FetchContent_MakeAvailable(simdjson)
endif()

function(respool_use_simdjson target)
  if(simdjson_FOUND)
    target_link_libraries(${target} PRIVATE simdjson::simdjson)
  else()
    target_sources(${target} PRIVATE ${simdjson_SOURCE_DIR}/singleheader/simdjson.cpp)
    target_include_directories(${target} SYSTEM PRIVATE ${simdjson_SOURCE_DIR}/singleheader)
  endif()
endfunction()

if(RESPOOL_BUILD_TESTS)
  find_package(GTest CONFIG QUIET)
  if(NOT GTest_FOUND)
    message(STATUS "GoogleTest is not installed (Debian: libgtest-dev, libgmock-dev): fetching it")
    set(INSTALL_GTEST OFF)
    FetchContent_Declare(googletest
      URL https://github.com/google/googletest/archive/refs/tags/v1.14.0.tar.gz
      URL_HASH SHA256=8ad598c73ad796e0d8280b082cebd82a630d73e73cd3c70057938a6501bba5d7)
    FetchContent_MakeAvailable(googletest)
  elseif(NOT TARGET GTest::gmock)
    message(FATAL_ERROR "GoogleTest is installed without GoogleMock: install that too (Debian: libgmock-dev)")
  endif()
endif()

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

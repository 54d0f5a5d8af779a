# Compiler settings that every target shares.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

# A contracted multiply and add rounds once where eager rounds twice.
set(RESPOOL_FLOAT_FLAGS -ffp-contract=off -fno-math-errno)

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)

if(RESPOOL_FUZZ)
  set(RESPOOL_SANITIZE ON)
endif()

if(RESPOOL_SANITIZE)
  add_compile_options(-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
elseif(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

# What the older libstdc++ lacks, such as std::filesystem, comes from the compiler's static one. The rest stays shared with
# torch, as exceptions, locales and streams must.
if(RESPOOL_LIBSTDCXX)
  set(RESPOOL_RUNTIME_LIBRARIES ${RESPOOL_LIBSTDCXX} -l:libstdc++.a)
endif()

find_program(RESPOOL_CCACHE ccache)
if(RESPOOL_CCACHE AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${RESPOOL_CCACHE})
endif()

# respool_embed(FILE...): makes each text a string literal, for `#include "embedded/NAME.inc"`.
function(respool_embed)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ARGN})
  foreach(path IN LISTS ARGN)
    cmake_path(GET path FILENAME name)
    file(READ ${path} text)
    file(CONFIGURE OUTPUT generated/embedded/${name}.inc CONTENT [[R"embedded(@text@)embedded"]] @ONLY)
  endforeach()
endfunction()

# respool_group_by_folder(TARGET SOURCE...): one unit for each folder of src/ or tests/, with the folders below it.
function(respool_group_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${RESPOOL_UNITY} UNITY_BUILD_MODE GROUP)
  # GCC takes an included source for a header, whose types may not use its anonymous namespace.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  foreach(source IN LISTS ARGN)
    file(RELATIVE_PATH path ${PROJECT_SOURCE_DIR} ${source})
    string(REGEX REPLACE "^[^/]+/([^/]+)/.*" "\\1" folder ${path})
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
endfunction()

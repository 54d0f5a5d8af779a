# The engine, which is tied to one torch build, and the Python extension around it.

# python/respool/_loader/build.py rebuilds the engine with these same lists, which wheel.cmake hands to it.
# NDEBUG is not optional: torch's headers must be read as they were when torch was built.
set(RESPOOL_ENGINE_COMPILE_FLAGS
  -std=c++20 -O2 -DNDEBUG -fPIC -fvisibility=hidden -fvisibility-inlines-hidden ${RESPOOL_FLOAT_FLAGS})
set(RESPOOL_ENGINE_LINK_FLAGS -Wl,--exclude-libs,ALL)
set(RESPOOL_TORCH_LIBRARIES c10 torch_cpu torch_python)

if(RESPOOL_SANITIZE)
  # Optimising takes several times as long under ASan, and UBSan needs type information that torch does not export.
  list(APPEND RESPOOL_ENGINE_COMPILE_FLAGS -O0 -fno-sanitize=undefined)
endif()

if(NOT (RESPOOL_BUILD_ENGINE OR RESPOOL_LIBTORCH))
  return()
endif()

file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS src/engine/*.cpp)
file(GLOB_RECURSE frontend_sources CONFIGURE_DEPENDS src/frontend/*.cpp)

# respool_probe_torch([FOLDER]): sets torch_problem, or else torch_root and platform_key, for the torch in that folder or
# for Python's own. find_package(Torch) would demand a CUDA toolkit for a CUDA build of torch.
macro(respool_probe_torch)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -P ${PROJECT_SOURCE_DIR}/cmake/probe_torch.py ${ARGN}
    OUTPUT_VARIABLE probe
    COMMAND_ERROR_IS_FATAL ANY)
  string(JSON torch_problem GET "${probe}" problem)
  if(NOT torch_problem)
    string(JSON torch_root GET "${probe}" root)
    string(JSON platform_key GET "${probe}" platform_key)
  endif()
endmacro()

# respool_add_engine(TARGET TORCH_ROOT): what needs torch and no Python. Sets torch_includes.
function(respool_add_engine target root)
  set(includes ${root}/include ${root}/include/torch/csrc/api/include)
  set(torch_includes ${includes} PARENT_SCOPE)
  add_library(${target} OBJECT ${engine_sources})
  respool_group_by_folder(${target} ${engine_sources})
  target_include_directories(${target} SYSTEM PUBLIC ${includes})
  # The header of torch's CUDA allocator includes CUDA's. Triton, which pip installs with torch, has them.
  find_path(RESPOOL_CUDA_INCLUDE crt/host_defines.h
    HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME PATHS ${root}/../triton/backends/nvidia /usr/local/cuda
    PATH_SUFFIXES include)
  if(RESPOOL_CUDA_INCLUDE)
    target_include_directories(${target} SYSTEM PUBLIC ${RESPOOL_CUDA_INCLUDE})
  endif()
  target_compile_options(${target} PUBLIC ${RESPOOL_ENGINE_COMPILE_FLAGS})
  target_link_options(${target} PUBLIC ${RESPOOL_ENGINE_LINK_FLAGS})
  target_link_directories(${target} PUBLIC ${root}/lib)
  target_link_libraries(${target} PUBLIC respool_core)
endfunction()

# respool_add_extension(TARGET ENGINE KEY): the Python extension around an engine, which wheel.cmake installs by its key.
function(respool_add_extension target engine key)
  Python_add_library(${target} MODULE WITH_SOABI ${frontend_sources})
  respool_group_by_folder(${target} ${frontend_sources})
  # torch's libraries come last: they export parts of libstdc++ by chance, and not the same in each build.
  target_link_libraries(${target} PRIVATE ${engine} respool_core ${RESPOOL_RUNTIME_LIBRARIES} ${RESPOOL_TORCH_LIBRARIES})
  # torch is imported first, so its libraries are already loaded, wherever they are on that machine.
  set_target_properties(${target} PROPERTIES
    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN;$ORIGIN/../../carried" RESPOOL_PLATFORM_KEY ${key})
  set(respool_extensions ${respool_extensions} ${target} PARENT_SCOPE)
endfunction()

if(RESPOOL_LIBTORCH)
  if(NOT EXISTS ${RESPOOL_LIBTORCH}/lib/libtorch_cpu.so)
    message(FATAL_ERROR "RESPOOL_LIBTORCH is ${RESPOOL_LIBTORCH}, which has no lib/libtorch_cpu.so")
  endif()
  set(torch_root ${RESPOOL_LIBTORCH})
  respool_add_engine(respool_engine ${torch_root})
  return()
endif()

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

if(RESPOOL_RELEASE_TORCHES)
  foreach(folder IN LISTS RESPOOL_RELEASE_TORCHES)
    respool_probe_torch(${folder})
    if(torch_problem)
      message(FATAL_ERROR "Cannot build an engine for ${folder}: ${torch_problem}")
    endif()
    # The name has no Python in it, so a build for the next Python finds the engine's objects up to date.
    string(REGEX MATCH "^[^-]+" name ${platform_key})
    respool_add_engine(respool_engine_${name} ${torch_root})
    respool_add_extension(_engine_${name} respool_engine_${name} ${platform_key})
    if(NOT EXISTS ${RESPOOL_CUDA_INCLUDE}/crt/host_defines.h
       OR NOT EXISTS ${torch_root}/include/c10/cuda/impl/cuda_cmake_macros.h)
      message(FATAL_ERROR "A release's engine needs a CUDA build of torch in ${folder}, and CUDA's headers. Set CUDA_HOME.")
    endif()
  endforeach()
  return()
endif()

respool_probe_torch()
if(torch_problem AND SKBUILD)
  message(STATUS "The engine is left for the first use to build: ${torch_problem}")
  return()
elseif(torch_problem)
  message(FATAL_ERROR "Cannot build the engine with ${Python_EXECUTABLE}: ${torch_problem}\n"
                      "Set -DPython_EXECUTABLE, or -DRESPOOL_BUILD_ENGINE=OFF for the core alone.")
endif()
respool_add_engine(respool_engine ${torch_root})
respool_add_extension(_engine respool_engine ${platform_key})

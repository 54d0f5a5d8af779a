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

if(RESPOOL_LIBTORCH)
  if(NOT EXISTS ${RESPOOL_LIBTORCH}/lib/libtorch_cpu.so)
    message(FATAL_ERROR "RESPOOL_LIBTORCH is ${RESPOOL_LIBTORCH}, which has no lib/libtorch_cpu.so")
  endif()
  set(torch_root ${RESPOOL_LIBTORCH})
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

  # find_package(Torch) would demand a CUDA toolkit for a CUDA build of torch, so ask Python instead.
  execute_process(
    COMMAND ${Python_EXECUTABLE} -P ${PROJECT_SOURCE_DIR}/cmake/probe_torch.py
    OUTPUT_VARIABLE probe
    COMMAND_ERROR_IS_FATAL ANY)
  string(JSON torch_problem GET "${probe}" problem)
  if(torch_problem AND SKBUILD)
    message(STATUS "The engine is left for the first use to build: ${torch_problem}")
    return()
  elseif(torch_problem)
    message(FATAL_ERROR "Cannot build the engine with ${Python_EXECUTABLE}: ${torch_problem}\n"
                        "Set -DPython_EXECUTABLE, or -DRESPOOL_BUILD_ENGINE=OFF for the core alone.")
  endif()
  string(JSON torch_root GET "${probe}" root)
  string(JSON RESPOOL_PLATFORM_KEY GET "${probe}" platform_key)
endif()
set(torch_includes ${torch_root}/include ${torch_root}/include/torch/csrc/api/include)

file(GLOB_RECURSE engine_sources CONFIGURE_DEPENDS src/engine/*.cpp)
add_library(respool_engine OBJECT ${engine_sources})
respool_group_by_folder(respool_engine ${engine_sources})
target_include_directories(respool_engine SYSTEM PUBLIC ${torch_includes})
# The header of torch's CUDA allocator includes CUDA's. Triton, which pip installs with torch, has them.
find_path(RESPOOL_CUDA_INCLUDE crt/host_defines.h
  HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME PATHS ${torch_root}/../triton/backends/nvidia /usr/local/cuda
  PATH_SUFFIXES include)
if(RESPOOL_CUDA_INCLUDE)
  target_include_directories(respool_engine SYSTEM PUBLIC ${RESPOOL_CUDA_INCLUDE})
endif()
target_compile_options(respool_engine PUBLIC ${RESPOOL_ENGINE_COMPILE_FLAGS})
target_link_options(respool_engine PUBLIC ${RESPOOL_ENGINE_LINK_FLAGS})
target_link_directories(respool_engine PUBLIC ${torch_root}/lib)
target_link_libraries(respool_engine PUBLIC respool_core)
if(RESPOOL_LIBTORCH)
  return()
endif()

file(GLOB_RECURSE frontend_sources CONFIGURE_DEPENDS src/frontend/*.cpp)
Python_add_library(_engine MODULE WITH_SOABI ${frontend_sources})
respool_group_by_folder(_engine ${frontend_sources})
target_link_libraries(_engine PRIVATE respool_engine ${RESPOOL_TORCH_LIBRARIES})
# torch is imported first, so its libraries are already loaded, wherever they are on that machine.
set_target_properties(_engine PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH $ORIGIN)

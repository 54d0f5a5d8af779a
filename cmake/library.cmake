# librespool.so, for C++ programs, with its headers and its CMake package. Its install component is "library".

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(headers ${PROJECT_SOURCE_DIR}/include)
file(GLOB library_sources CONFIGURE_DEPENDS src/libtorch/*.cpp)
add_library(respool SHARED ${library_sources})
respool_group_by_folder(respool ${library_sources})
target_compile_features(respool PUBLIC cxx_std_20)
target_include_directories(respool PUBLIC $<BUILD_INTERFACE:${headers}> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_include_directories(respool SYSTEM PUBLIC "$<BUILD_INTERFACE:${torch_includes}>")
target_link_libraries(respool PRIVATE respool_engine respool_report
  PUBLIC ${torch_root}/lib/libc10.so ${torch_root}/lib/libtorch_cpu.so)
# libtorch.so has no symbols of its own, but loads the CUDA kernels.
target_link_libraries(respool PRIVATE -Wl,--push-state,--no-as-needed ${torch_root}/lib/libtorch.so -Wl,--pop-state)
set_target_properties(respool PROPERTIES INSTALL_RPATH "$ORIGIN/respool;${torch_root}/lib")

# Graphs need pools of torch's allocator.
if(EXISTS ${torch_root}/lib/libtorch_cuda.so)
  if(RESPOOL_CUDA_INCLUDE)
    target_compile_definitions(respool PRIVATE RESPOOL_HAS_CUDA_HEADERS)
    target_link_libraries(respool PRIVATE c10_cuda torch_cuda)
  else()
    message(WARNING "CUDA's headers were not found, so the C++ library will use no graphs. Set CUDA_HOME.")
  endif()
endif()

set(part COMPONENT library)
if(SKBUILD)
  list(APPEND part EXCLUDE_FROM_ALL)  # of the wheel
endif()
set(package ${CMAKE_INSTALL_LIBDIR}/cmake/respool)
# CMake would refuse to export torch's folders where they lie in the checkout, as those of .venv do.
file(CONFIGURE OUTPUT respoolConfig.cmake CONTENT [[
include("${CMAKE_CURRENT_LIST_DIR}/respoolTargets.cmake")
target_include_directories(respool::respool SYSTEM INTERFACE "@torch_includes@")
]] @ONLY)
write_basic_package_version_file(respoolConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS respool EXPORT respool LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} ${part})
install(FILES ${RESPOOL_CARRIED_LIBRARIES} DESTINATION ${CMAKE_INSTALL_LIBDIR}/respool ${part})
install(DIRECTORY ${headers}/ DESTINATION ${CMAKE_INSTALL_INCLUDEDIR} ${part})
install(EXPORT respool NAMESPACE respool:: FILE respoolTargets.cmake DESTINATION ${package} ${part})
install(FILES ${PROJECT_BINARY_DIR}/respoolConfig.cmake ${PROJECT_BINARY_DIR}/respoolConfigVersion.cmake
  DESTINATION ${package} ${part})

if(NOT RESPOOL_BUILD_TESTS OR NOT Python_EXECUTABLE)
  return()
endif()
file(GLOB library_tests CONFIGURE_DEPENDS tests/libtorch/*.cpp)
add_executable(respool_library_tests ${library_tests})
respool_group_by_folder(respool_library_tests ${library_tests})
target_compile_options(respool_library_tests PRIVATE -O0)
target_link_libraries(respool_library_tests PRIVATE respool GTest::gmock GTest::gtest_main)
add_test(NAME library COMMAND
  ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/tests/libtorch/run.py $<TARGET_FILE:respool_library_tests>)
set_tests_properties(library PROPERTIES ENVIRONMENT_MODIFICATION PYTHONPATH=path_list_prepend:${PROJECT_SOURCE_DIR}/python)

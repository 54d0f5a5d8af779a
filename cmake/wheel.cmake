# What the wheel holds under respool/_native, as python/respool/_loader/bundle.py reads it:
#   librespool_core.a   the core
#   _report.so          the extension that reads and writes reports
#   carried/            libraries of the system's that the core needs
#   src/                every header, and the engine's sources
#   build.json          the engine's flags, and a hash of those and of all sources
#   engines/KEY/        an engine for each torch that was there to build one with

set(native respool/_native)

function(respool_json_array out)
  list(JOIN ARGN "\", \"" items)
  set(${out} "[\"${items}\"]" PARENT_SCOPE)
endfunction()

respool_json_array(compile_flags ${RESPOOL_ENGINE_COMPILE_FLAGS})
respool_json_array(link_flags ${RESPOOL_ENGINE_LINK_FLAGS})
respool_json_array(libraries ${RESPOOL_TORCH_LIBRARIES} ${CMAKE_DL_LIBS} pthread)

# Hashing while configuring is enough, since scikit-build-core configures before every build.
file(GLOB_RECURSE hashed_files RELATIVE ${PROJECT_SOURCE_DIR} src/*)
set(listing "${compile_flags} ${link_flags} ${libraries} ${simdjson_name}")
foreach(name IN LISTS hashed_files)
  file(SHA256 ${PROJECT_SOURCE_DIR}/${name} digest)
  string(APPEND listing "\n${name} ${digest}")
endforeach()
string(SHA256 source_hash "${listing}")
string(SUBSTRING ${source_hash} 0 16 source_hash)

file(CONFIGURE OUTPUT build.json CONTENT [[{
  "source_hash": "@source_hash@",
  "compile_flags": @compile_flags@,
  "link_flags": @link_flags@,
  "libraries": @libraries@
}
]] @ONLY)

install(FILES ${PROJECT_BINARY_DIR}/build.json DESTINATION ${native})
install(TARGETS respool_core ARCHIVE DESTINATION ${native})
install(TARGETS _report LIBRARY DESTINATION ${native})
install(FILES ${RESPOOL_CARRIED_LIBRARIES} DESTINATION ${native}/carried)
install(DIRECTORY src DESTINATION ${native} PATTERN "*.cpp" EXCLUDE PATTERN "*.cuh" EXCLUDE
  PATTERN "report*" EXCLUDE PATTERN libtorch EXCLUDE)
install(DIRECTORY src/engine src/frontend DESTINATION ${native}/src FILES_MATCHING PATTERN "*.cpp")
foreach(extension IN LISTS respool_extensions)
  get_target_property(key ${extension} RESPOOL_PLATFORM_KEY)
  install(PROGRAMS $<TARGET_FILE:${extension}> DESTINATION ${native}/engines/${key}-${source_hash} RENAME _engine.so)
endforeach()

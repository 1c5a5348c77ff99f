foreach(name ranks sharing faults)
  fb_test(cluster_${name} SOURCES test_${name}.c LINK engine_harness)
endforeach()

foreach(name placement balancer)
  fb_test(cluster_${name} SOURCES test_${name}.c LINK fb_engine)
endforeach()

foreach(name time_exchange time_moves)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE fb_engine)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endforeach()

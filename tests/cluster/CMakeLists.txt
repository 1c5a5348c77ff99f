foreach(name ranks sharing faults)
  fb_test(cluster_${name} SOURCES test_${name}.c LINK engine_harness)
endforeach()

foreach(name placement balancer)
  fb_test(cluster_${name} SOURCES test_${name}.c LINK fb_engine)
endforeach()

add_executable(time_exchange time_exchange.c)
target_link_libraries(time_exchange PRIVATE fb_cluster)
set_target_properties(time_exchange PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

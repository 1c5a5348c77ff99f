add_library(engine_harness STATIC harness.c workload.c)
target_compile_definitions(engine_harness PRIVATE WITH_CUDA=$<BOOL:${FINBACK_CUDA}>)
target_link_libraries(engine_harness PUBLIC fb_engine model_rig)

foreach(name allocation cache constraints copies images offload requests same_bits simulation
             sizes speculation speculator store_faults threads)
  fb_test(engine_${name} SOURCES test_${name}.c LINK engine_harness)
endforeach()
target_link_libraries(test_engine_store_faults PRIVATE store_entries)
target_sources(test_engine_simulation PRIVATE machine.c)
target_sources(test_engine_speculator PRIVATE ${PROJECT_SOURCE_DIR}/src/cli/bench_acceptance.c
                                              ${PROJECT_SOURCE_DIR}/src/cli/bench_load.c)

add_executable(measure_acceptance measure_acceptance.c)
target_link_libraries(measure_acceptance PRIVATE engine_harness)
add_executable(time_requests time_requests.c)
target_link_libraries(time_requests PRIVATE fb_engine)
set_target_properties(measure_acceptance time_requests PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

add_library(model_rig STATIC idle.c rig.c)
target_include_directories(model_rig PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_compile_definitions(model_rig PRIVATE WITH_CUDA=$<BOOL:${FINBACK_CUDA}>)
target_link_libraries(model_rig PUBLIC fb_model fb_backend PkgConfig::cmocka)

foreach(name benchmark formats golden images numerics one_step prefill refusals release)
  fb_test(model_${name} SOURCES test_${name}.c LINK model_rig)
endforeach()

foreach(name golden images)
  fb_test(model_plain_${name} SOURCES test_${name}.c LINK model_rig fb_cpu_plain)
  target_compile_definitions(test_model_plain_${name} PRIVATE PLAIN)
endforeach()

add_executable(time_vision time_vision.c)
target_link_libraries(time_vision PRIVATE fb_model fb_backend)
set_target_properties(time_vision PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

add_library(model_rig STATIC idle.c rig.c)
target_include_directories(model_rig PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_compile_definitions(model_rig PRIVATE WITH_CUDA=$<BOOL:${FINBACK_CUDA}>)
target_link_libraries(model_rig PUBLIC fb_model fb_backend PkgConfig::cmocka)

foreach(name benchmark golden one_step prefill refusals release)
  fb_test(model_${name} SOURCES test_${name}.c LINK model_rig)
endforeach()

fb_test(model_plain SOURCES test_golden.c LINK model_rig fb_cpu_plain)
target_compile_definitions(test_model_plain PRIVATE PLAIN)

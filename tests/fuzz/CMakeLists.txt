add_library(fuzz_targets STATIC
  batch.c checkpoint.c command.c fleet.c grammar.c image.c mutate.c output.c parcel.c requests.c
  site.c store.c support.c targets.c text.c
  ../grammar/trial.c ${PROJECT_SOURCE_DIR}/src/cli/values.c)
target_include_directories(fuzz_targets PRIVATE ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(fuzz_targets PUBLIC fb_batch fb_server)
target_link_options(fuzz_targets PUBLIC LINKER:--wrap=fb_submit,--wrap=fb_system_resources,--wrap=usleep)

fb_test(fuzz SOURCES test_fuzz.c LINK fuzz_targets)

# ./run in this folder builds it, with the library instrumented for coverage.
if(FINBACK_SANITIZE MATCHES "fuzzer-no-link")
  add_executable(fuzzer fuzzer.c)
  target_link_libraries(fuzzer PRIVATE fuzz_targets)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)

  # The CPU's operations parse nothing, and clang takes minutes to instrument their kernels.
  get_directory_property(operations DIRECTORY ${PROJECT_SOURCE_DIR}/src/backend/cpu BUILDSYSTEM_TARGETS)
  foreach(target ${operations})
    target_compile_options(${target} PRIVATE -fno-sanitize=all -g1)
  endforeach()
endif()

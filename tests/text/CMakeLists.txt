fb_test(text SOURCES test_text.c LINK fb_text)

# tests/python and bench/tokenizer.py drive the library through this.
add_executable(text_probe probe.c)
target_link_libraries(text_probe PRIVATE fb_text)
set_target_properties(text_probe PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

# Coverage needs the library instrumented too: -DFINBACK_SANITIZE=address,undefined,fuzzer-no-link.
if(FINBACK_SANITIZE MATCHES "fuzzer-no-link")
  add_executable(fuzz_parser fuzz_parser.c)
  target_link_libraries(fuzz_parser PRIVATE fb_text)
  target_link_options(fuzz_parser PRIVATE -fsanitize=fuzzer)
  set_target_properties(fuzz_parser PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endif()

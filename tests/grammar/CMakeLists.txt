fb_test(matcher SOURCES test_matcher.c trial.c LINK fb_grammar)

# tests/python and bench/grammar.py load the library through this.
add_library(grammar_probe MODULE trial.c)
target_link_libraries(grammar_probe PRIVATE
  -Wl,--whole-archive fb_grammar fb_text -Wl,--no-whole-archive)
target_link_options(grammar_probe PRIVATE -Wl,-Bsymbolic)
set_target_properties(grammar_probe PROPERTIES
  PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

# Coverage needs the library instrumented too: -DFINBACK_SANITIZE=address,undefined,fuzzer-no-link.
if(FINBACK_SANITIZE MATCHES "fuzzer-no-link")
  foreach(form regex json_schema ebnf)
    string(TOUPPER ${form} answer)
    add_executable(fuzz_${form} fuzz.c trial.c)
    target_compile_definitions(fuzz_${form} PRIVATE FUZZ_ANSWER=FB_ANSWER_${answer})
    target_link_libraries(fuzz_${form} PRIVATE fb_grammar)
    target_link_options(fuzz_${form} PRIVATE -fsanitize=fuzzer)
    set_target_properties(fuzz_${form} PROPERTIES
      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  endforeach()
endif()

add_executable(finback
  constraint.c
  grammar.c
  main.c
  options.c
  terminal.c
  values.c)
target_link_libraries(finback PRIVATE
  fb_grammar
  fb_base)
set_target_properties(finback PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

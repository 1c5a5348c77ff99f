add_executable(finback
  bench.c
  bench_acceptance.c
  bench_decode.c
  bench_kernels.c
  bench_load.c
  bench_prefill.c
  bench_report.c
  bench_shapes.c
  constraint.c
  grammar.c
  main.c
  options.c
  terminal.c
  values.c)
target_link_libraries(finback PRIVATE
  fb_engine
  fb_fixture
  fb_grammar
  fb_base)
set_target_properties(finback PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

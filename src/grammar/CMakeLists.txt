fb_component(grammar
  SOURCES arena.c array.c cache.c calls.c cases.c charset.c chart.c compile.c compiler.c
          constant.c container.c coverage.c datum.c decimal.c dfa.c expression.c formats.c formula.c gbnf.c
          machine.c mask.c matcher.c object.c pattern.c reference.c regex.c scanner.c schema.c
          spelling.c token_index.c value.c
  LINK fb_text)
set_source_files_properties(mask.c PROPERTIES COMPILE_OPTIONS -O3) # To vectorise.

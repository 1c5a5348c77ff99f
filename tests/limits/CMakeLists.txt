fb_test(limits SOURCES test_limits.c ../fuzz/site.c ../fuzz/support.c LINK fb_protocol)
target_compile_definitions(test_limits PRIVATE SANITIZED=$<BOOL:$<1:${FINBACK_SANITIZE}>>)
target_link_options(test_limits PRIVATE LINKER:--wrap=fb_system_seconds)

file(GLOB cases CONFIGURE_DEPENDS cases_*.c)
fb_test(backend SOURCES runner.c harness.c ${cases} LINK fb_fixture)
target_compile_definitions(test_backend PRIVATE FB_HAS_CUDA=$<BOOL:${FINBACK_CUDA}>)

fb_test(emit SOURCES test_emit.c LINK fb_protocol)
fb_test(service SOURCES test_service.c LINK fb_protocol)
target_link_options(test_service PRIVATE LINKER:--wrap=fb_step,--wrap=fb_submit)

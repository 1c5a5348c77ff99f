fb_test(system SOURCES test_system.c LINK fb_base)

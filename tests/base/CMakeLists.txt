fb_test(gang SOURCES test_gang.c LINK fb_base)
fb_test(pages SOURCES test_pages.c LINK fb_base)
fb_test(system SOURCES test_system.c LINK fb_base)

fb_component(base
  SOURCES buffer.c error.c file.c
  LINK Threads::Threads m
  PACKAGES jansson libcrypto)

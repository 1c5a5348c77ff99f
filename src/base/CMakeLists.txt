fb_component(base
  SOURCES authorities.c buffer.c error.c file.c gang.c hash.c pages.c path.c system.c workers.c
          write.c
  LINK Threads::Threads m
  PACKAGES jansson libcrypto)

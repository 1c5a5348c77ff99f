fb_component(store
  SOURCES folder.c redis.c store.c
  LINK fb_base
  PACKAGES hiredis libcurl libxxhash)

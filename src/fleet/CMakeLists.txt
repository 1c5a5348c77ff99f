fb_component(fleet
  SOURCES encoder.c entry.c supplier.c vision_workers.c
  LINK fb_model fb_store Threads::Threads
  PACKAGES libcurl jansson)

fb_component(server
  SOURCES access.c calls.c metrics.c routes.c server.c workers.c
  LINK fb_protocol
  PACKAGES libevent)

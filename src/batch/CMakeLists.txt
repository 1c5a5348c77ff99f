fb_component(batch
  SOURCES batch.c input.c keys.c lines.c results.c resume.c
  LINK fb_protocol
  PACKAGES libxxhash)

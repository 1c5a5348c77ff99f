fb_component(checkpoint
  SOURCES checkpoint.c config.c index.c safetensors.c tensor.c
  LINK fb_base)

fb_component(model
  SOURCES counter.c dense.c floor.c loader.c model.c relay.c sampling.c step.c
          v41/config.c v41/draft.c v41/engram.c v41/engram_hash.c v41/family.c v41/floor.c
          v41/forward.c v41/images.c v41/ranks.c v41/vision.c v41/weights.c
  LINK fb_base fb_checkpoint fb_cluster fb_text fb_image m)

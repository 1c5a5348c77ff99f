find_package(OpenMP REQUIRED COMPONENTS C)

fb_component(engine
  SOURCES adjustments.c batch.c cache.c codec.c drafting.c engine.c images.c inbox.c job.c layout.c masks.c
          outputs.c pool.c prefix.c rig.c scheduler.c sequence.c speculation.c step.c tiers.c
  LINK fb_backend fb_grammar fb_model fb_store Threads::Threads OpenMP::OpenMP_C)

fb_component(engine
  SOURCES adjustments.c batch.c bell.c cache.c codec.c crew.c drafting.c engine.c front.c handover.c
          images.c inbox.c job.c layout.c masks.c outputs.c parcel.c pixels.c pool.c prefix.c
          ranks.c rig.c role.c scheduler.c sequence.c setup.c sharing.c speculation.c split.c step.c
          tiers.c
  LINK fb_backend fb_fleet fb_grammar fb_model fb_store Threads::Threads)

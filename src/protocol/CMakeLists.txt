fb_component(protocol
  SOURCES answers.c chat.c choices.c completions.c dialogue.c draft.c emit.c faults.c fields.c
          fleet.c images.c logprobs.c measures.c media.c
          messages.c messages_request.c parameters.c responses.c
          responses_request.c service.c tokens.c
  LINK fb_engine fb_text)

/* Errors in each vendor's words. */
#pragma once

#include "protocol/protocol.h"

#define FB_CODE_TOO_LONG "context_length_exceeded"

fb_fault fb_fault_of_status(fb_status status, const char *message);

/* Agents look for these words, and shorten their history when they find them. max_tokens is 0 if
 * the request has none. */
fb_fault fb_fault_too_long(const fb_api *api, int32_t context, size_t prompt_tokens,
                           int32_t max_tokens);

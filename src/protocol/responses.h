/* What the two halves of OpenAI's Responses API share. */
#pragma once

#include "protocol/exchange.h"

/* The model sees every tool as a function, and one in a namespace as "namespace::name". */
typedef enum { FB_TOOL_FUNCTION, FB_TOOL_CUSTOM, FB_TOOL_SEARCH } fb_tool_kind;

#define FB_NAMESPACE_SEPARATOR "::"

/* The one parameter of a custom tool, which takes free text. */
#define FB_CUSTOM_PARAMETER "input"

void fb_read_responses_request(fb_draft *draft, fb_field body);

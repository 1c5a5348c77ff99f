/* cmocka, and assertions on the library's statuses. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "finback.h"

/* The call may name `err`, an fb_error that the macro provides. */
#define assert_ok(call)                                                                            \
    do {                                                                                           \
        fb_error err = {{0}};                                                                      \
        if ((call) != FB_OK)                                                                       \
            fail_msg("%s: %s", #call, err.message);                                                \
    } while (0)

/* The call must fail with this status and a message that holds these words. */
#define assert_fails(call, status, words)                                                          \
    do {                                                                                           \
        fb_error err = {{0}};                                                                      \
        assert_int_equal((call), (status));                                                        \
        if (!strstr(err.message, (words)))                                                         \
            fail_msg("expected \"%s\" in \"%s\"", (words), err.message);                           \
    } while (0)

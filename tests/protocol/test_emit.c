#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "check.h"
#include "protocol/emit.h"

static void assert_written(float value, const char *expected)
{
    fb_buffer out = {0};

    fb_emit(&out, "%f", value);
    assert_string_equal(out.data, expected);
    fb_buffer_free(&out);
}

static void assert_as_printf(float value)
{
    char expected[64];

    snprintf(expected, sizeof expected, value == truncf(value) ? "%.1f" : "%.9g", value);
    assert_written(value, expected);
    assert_true(strtof(expected, NULL) == value);
}

static void logprobs_have_printfs_digits(void **state)
{
    (void)state;
    for (uint32_t bits = 0; bits < 0x7F800000; bits += 9973) {
        float value;

        memcpy(&value, &bits, sizeof value);
        assert_as_printf(-value);
    }
    for (int power = -6; power <= 10; power++) {
        float edge = powf(10, (float)power);

        assert_as_printf(nextafterf(edge, 0));
        assert_as_printf(edge);
        assert_as_printf(nextafterf(edge, INFINITY));
    }
    for (int odd = 1; odd < 100; odd += 2)
        assert_as_printf(-1 - (float)odd / 512); /* The tenth digit is a last 5. */
    assert_written(-INFINITY, "-9999.0");
}

static void integers_and_long_patterns_are_whole(void **state)
{
    fb_buffer out = {0};

    (void)state;
    fb_emit(
        &out,
        "{'a key that is longer than what the writer copies at once, by a little':[%d%,%d%,%l]}", 0,
        (size_t)1, -70, (size_t)2, INT64_MIN);
    assert_string_equal(out.data, "{\"a key that is longer than what the writer copies at once, by "
                                  "a little\":[0,-70,-9223372036854775808]}");
    fb_buffer_free(&out);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(logprobs_have_printfs_digits),
        cmocka_unit_test(integers_and_long_patterns_are_whole),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

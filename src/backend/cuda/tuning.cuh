#pragma once
#include <cstdlib>
extern "C" int fb_tuning_epoch;
#define tuning(name, fallback)                                                                     \
    ([] {                                                                                          \
        static int epoch = -1, value;                                                              \
        if (epoch != fb_tuning_epoch) {                                                            \
            const char *text = getenv("FB_" name);                                                 \
            value = text ? atoi(text) : (fallback);                                                \
            epoch = fb_tuning_epoch;                                                               \
        }                                                                                          \
        return value;                                                                              \
    }())

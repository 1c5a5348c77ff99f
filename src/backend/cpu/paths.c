/* Which instruction paths there are, and which of them this machine runs. */
#include "backend/cpu/kernels/kernels.h"

extern const fb_cpu_kernels fb_cpu_kernels_portable, fb_cpu_kernels_avx2, fb_cpu_kernels_avx512;
extern const fb_cpu_multiplier fb_cpu_multiplier_portable, fb_cpu_multiplier_avx2,
    fb_cpu_multiplier_avx512, fb_cpu_multiplier_avx512bf16;

#define PATH(name, base)                                                                           \
    {                                                                                              \
#name, &fb_cpu_kernels_##base, &fb_cpu_multiplier_##base, &fb_cpu_multiplier_##name        \
    }

static const fb_cpu_path portable = PATH(portable, portable);

const fb_cpu_path *fb_cpu_path_at(int32_t index)
{
    const fb_cpu_path *usable[4];
    int32_t count = 0;

#if defined(__x86_64__) && !defined(FB_CPU_PLAIN)
    static const fb_cpu_path avx2 = PATH(avx2, avx2), avx512 = PATH(avx512, avx512),
                             avx512bf16 = PATH(avx512bf16, avx512);
    bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");

    /* Only AMD's cores issue the bf16 dot product as often as a multiply-add. */
    if (has_avx512 && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd"))
        usable[count++] = &avx512bf16;
    if (has_avx512)
        usable[count++] = &avx512;
    if (has_avx2)
        usable[count++] = &avx2;
#endif
    usable[count++] = &portable;
    return index < count ? usable[index] : NULL;
}

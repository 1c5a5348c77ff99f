/* Memory that is handed out in small pieces and freed all at once. */
#pragma once

#include <stddef.h>

/* Starts zeroed. */
typedef struct {
    struct fb_arena_block *blocks;
    char *next;
    size_t left_bytes, size_bytes;
} fb_arena;

/* Aligned for pointers and 64-bit integers, and not cleared. NULL if memory ran out. */
void *fb_arena_take(fb_arena *arena, size_t size_bytes);
void fb_arena_free(fb_arena *arena); /* Leaves it zeroed. */

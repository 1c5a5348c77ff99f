#include "grammar/arena.h"

#include <sanitizer/asan_interface.h>
#include <stdlib.h>

#include "base/numbers.h"

enum { BLOCK_BYTES = 32 << 10, ALIGNMENT = 8 };

struct fb_arena_block {
    struct fb_arena_block *next;
    char bytes[];
};

void *fb_arena_take(fb_arena *arena, size_t size_bytes)
{
    /* The byte past each piece stays poisoned, so that AddressSanitizer sees overruns. */
    size_t taken = FB_ROUND_UP(size_bytes + 1, ALIGNMENT);
    char *piece = arena->next;

    if (taken > arena->left_bytes) {
        size_t room = taken > BLOCK_BYTES / 4 ? taken : BLOCK_BYTES;
        struct fb_arena_block *block = malloc(sizeof *block + room);

        if (!block)
            return NULL;
        block->next = arena->blocks;
        arena->blocks = block;
        arena->size_bytes += room;
        piece = block->bytes;
        ASAN_POISON_MEMORY_REGION(piece, room);
        if (room > taken) {
            arena->next = piece + taken;
            arena->left_bytes = room - taken;
        }
    } else {
        arena->next += taken;
        arena->left_bytes -= taken;
    }
    ASAN_UNPOISON_MEMORY_REGION(piece, size_bytes);
    return piece;
}

void fb_arena_free(fb_arena *arena)
{
    while (arena->blocks) {
        struct fb_arena_block *block = arena->blocks;

        arena->blocks = block->next;
        free(block);
    }
    *arena = (fb_arena){0};
}

#include "grammar/compiler.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <xxhash.h>

#include "base/error.h"
#include "base/numbers.h"

fb_status fb_attempt(fb_compiler *c, void (*stage)(void *), void *argument)
{
    jmp_buf escape, *outer = c->escape;
    int depth = c->depth;

    c->escape = &escape;
    if (setjmp(escape) == 0) {
        stage(argument);
        c->status = FB_OK;
    }
    c->escape = outer;
    c->depth = depth;
    return c->status;
}

bool fb_attempt_optional(fb_compiler *c, void (*stage)(void *), void *argument)
{
    size_t reserve = c->work_left / 2;
    fb_status status;

    c->work_left -= reserve;
    status = fb_attempt(c, stage, argument);
    c->work_left += reserve;
    if (status == FB_NO_MEMORY)
        fb_unwind(c, status);
    return status == FB_OK;
}

void fb_unwind(fb_compiler *c, fb_status status)
{
    c->status = status;
    longjmp(*c->escape, 1);
}

void fb_refuse(fb_compiler *c, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    vsnprintf(c->error.message, sizeof c->error.message, format, args);
    va_end(args);
    fb_unwind(c, FB_INVALID);
}

void fb_descend(fb_compiler *c)
{
    if (++c->depth > FB_MAX_NESTING)
        fb_refuse(c, "nested deeper than the limit of %d levels, or without end", FB_MAX_NESTING);
}

void *fb_allocate(fb_compiler *c, size_t count, size_t item_size)
{
    size_t size_bytes;
    void *memory;

    if (__builtin_mul_overflow(count, item_size, &size_bytes))
        size_bytes = SIZE_MAX;
    fb_spend(c, size_bytes / 4 + 2);
    memory = fb_arena_take(&c->arena, size_bytes);
    if (!memory)
        fb_unwind(c, fb_fail(&c->error, FB_NO_MEMORY, "no memory to compile the constraint"));
    return memset(memory, 0, size_bytes);
}

void *fb_list_grow(fb_compiler *c, const void *items, size_t *capacity, size_t item_size)
{
    size_t larger = *capacity ? 2 * *capacity : 4;
    void *moved = fb_allocate(c, larger, item_size);

    if (items)
        memcpy(moved, items, *capacity * item_size);
    *capacity = larger;
    return moved;
}

static void add_buckets(fb_compiler *c, fb_memo *memo)
{
    size_t count = memo->bucket_count ? 4 * memo->bucket_count : 16;
    fb_memo_entry **buckets = FB_NEW(c, fb_memo_entry *, count);

    for (size_t i = 0; i < memo->bucket_count; i++) {
        for (fb_memo_entry *entry = memo->buckets[i], *next; entry; entry = next) {
            next = entry->next;
            entry->next = buckets[entry->hash & (count - 1)];
            buckets[entry->hash & (count - 1)] = entry;
        }
    }
    memo->buckets = buckets;
    memo->bucket_count = count;
}

fb_memo_entry *fb_memo_at(fb_compiler *c, fb_memo *memo, const void *key, size_t key_bytes)
{
    fb_memo_entry **bucket, *entry;
    uint32_t hash = (uint32_t)XXH3_64bits(key, key_bytes);
    size_t passed = 0;

    if (memo->count == memo->bucket_count)
        add_buckets(c, memo);
    bucket = &memo->buckets[hash & (memo->bucket_count - 1)];
    for (entry = *bucket; entry; entry = entry->next, passed++)
        if (entry->hash == hash &&
            fb_text_equal((fb_text){entry->key, entry->key_bytes}, (fb_text){key, key_bytes}))
            break;
    /* Keys hold addresses, so only chains that chance cannot explain may count as work. */
    fb_spend(c, 4 + key_bytes / 16 + (passed > 32 ? passed : 0));
    if (entry)
        return entry;

    entry = fb_allocate(c, 1, sizeof *entry + key_bytes);
    entry->next = *bucket;
    entry->hash = hash;
    entry->key_bytes = (uint32_t)key_bytes;
    if (key_bytes)
        memcpy(entry->key, key, key_bytes);
    *bucket = entry;
    memo->count++;
    return entry;
}

int fb_text_compare(const void *left, const void *right)
{
    const fb_text *a = left, *b = right;
    int order = a->length && b->length ? memcmp(a->data, b->data, FB_MIN(a->length, b->length)) : 0;

    return order ? order : (a->length > b->length) - (a->length < b->length);
}

fb_texts fb_texts_sorted(fb_compiler *c, const fb_text *texts, size_t count)
{
    fb_text *sorted = FB_NEW(c, fb_text, count);

    for (size_t i = 0; i < count; i++)
        sorted[i] = texts[i];
    qsort(sorted, count, sizeof *sorted, fb_text_compare);
    return (fb_texts){sorted, count, count};
}

fb_text fb_text_join(fb_compiler *c, fb_text a, fb_text b)
{
    char *text = FB_NEW(c, char, a.length + b.length);

    memcpy(mempcpy(text, a.data, a.length), b.data, b.length);
    return (fb_text){text, a.length + b.length};
}

/* What every stage of compiling shares: memory, a budget of work, and a way to refuse.
 *
 * The stages are deeply recursive and hold nothing but arena memory. So a refusal unwinds straight
 * to the nearest fb_attempt, which turns it into a status, and no stage checks for failure.
 */
#pragma once

#include <setjmp.h>
#include <stdint.h>
#include <string.h>

#include "grammar/arena.h"
#include "grammar/grammar.h"
#include "grammar/limits.h"
#include "text/utf8.h"

#define FB_TEXT(literal) ((fb_text){(literal), sizeof(literal) - 1})
#define FB_UNBOUNDED UINT32_MAX

/* Starts zeroed but for work_left. Freeing the arena frees all that was compiled. */
typedef struct {
    fb_arena arena;
    size_t work_left;
    int depth;
    jmp_buf *escape;
    fb_status status;
    fb_error error;
    const struct fb_datum *place; /* The part of a schema to blame for a refusal, if any. */
} fb_compiler;

/* Runs `stage`. If it refuses, returns the status, with the message in c->error. */
fb_status fb_attempt(fb_compiler *c, void (*stage)(void *), void *argument);

/* For a stage that may be left out: it gets half of the work that remains, and false means that
 * it refused. Running out of memory still unwinds the caller. */
bool fb_attempt_optional(fb_compiler *c, void (*stage)(void *), void *argument);

_Noreturn void fb_refuse(fb_compiler *c, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
_Noreturn void fb_unwind(fb_compiler *c, fb_status status); /* Keeps the message. */

static inline void fb_spend(fb_compiler *c, size_t work)
{
    if (work > c->work_left)
        fb_refuse(c, "too complex: compiling would pass the limit of %d steps",
                  FB_MAX_COMPILE_WORK);
    c->work_left -= work;
}

/* Bracket each level of a recursion whose depth the input decides. */
void fb_descend(fb_compiler *c);
static inline void fb_ascend(fb_compiler *c)
{
    c->depth--;
}

void *fb_allocate(fb_compiler *c, size_t count, size_t item_size); /* Zeroed. */

#define FB_NEW(c, type, count) ((type *)fb_allocate((c), (count), sizeof(type)))

/* A growing array in the arena. Starts zeroed. The pushed value may not itself push to the list. */
#define FB_LIST(type)                                                                              \
    struct {                                                                                       \
        type *items; /* NOLINT(bugprone-macro-parentheses) */                                      \
        size_t count, capacity;                                                                    \
    }
#define FB_PUSH(c, list, ...)                                                                      \
    ((list).count == (list).capacity                                                               \
         ? (void)((list).items =                                                                   \
                      fb_list_grow((c), (list).items, &(list).capacity, sizeof *(list).items))     \
         : (void)0,                                                                                \
     (list).items[(list).count] = (__VA_ARGS__), (void)(list).count++)

void *fb_list_grow(fb_compiler *c, const void *items, size_t *capacity, size_t item_size);

typedef FB_LIST(uint32_t) fb_ids;
typedef FB_LIST(fb_text) fb_texts;

/* A table keyed by bytes. Starts zeroed. */
typedef struct {
    struct fb_memo_entry **buckets;
    size_t count, bucket_count;
} fb_memo;

typedef struct fb_memo_entry {
    struct fb_memo_entry *next;
    uint32_t hash, key_bytes;
    union { /* The caller's; zero in a new entry. */
        void *pointer;
        const void *constant;
        uint32_t id;
    };
    char key[];
} fb_memo_entry;

/* Finds the entry, or adds it with a copy of the key. Entries never move. */
fb_memo_entry *fb_memo_at(fb_compiler *c, fb_memo *memo, const void *key, size_t key_bytes);

fb_text fb_text_join(fb_compiler *c, fb_text a, fb_text b);
int fb_text_compare(const void *left, const void *right); /* For qsort and bsearch. */
fb_texts fb_texts_sorted(fb_compiler *c, const fb_text *texts, size_t count); /* A copy. */

/* For "%.*s" in a message. */
#define FB_QUOTE(span) (int)((span).length < 200 ? (span).length : 200), (span).data

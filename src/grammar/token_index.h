/* The vocabulary, arranged for making masks.
 *
 * Tokens are dealt into slices by the characters that they use: lower-case words, words after a
 * space, and so on. If a state allows every text of a slice's characters up to some length, a
 * ready-made mask gives all those tokens at once. Only what is left is tried byte by byte, in
 * tries.
 */
#pragma once

#include "grammar/charset.h"

/* Children are adjacent, in order of their bytes. */
typedef struct {
    uint32_t first_child;
    int32_t token; /* That ends here, or -1. */
    uint16_t child_count;
    uint8_t byte;
    uint8_t most_chars; /* In a token at or below this node, up to FB_MANY_CHARS. */
} fb_trie_node;

enum { FB_SLICE_COUNT = 10, FB_MANY_CHARS = 255 };

typedef struct {
    fb_digit_runs alphabet; /* In UTF-8. */
    bool spaced;            /* Its tokens are a space and then characters of the alphabet. */
    const uint32_t *mask;
    const fb_trie_node *trie; /* The root is first. */
} fb_slice;

/* A token with the same bytes as one in a trie. */
typedef struct {
    int32_t token, original;
} fb_twin;

struct fb_token_index {
    fb_arena arena;
    int32_t count, end_count, think_id, think_end_id, dsml_id;
    const int32_t *end_ids;
    const fb_text *tokens;  /* Empty for those that are never text. */
    const uint32_t *silent; /* A mask of those that do not show at all. */
    size_t mask_words;

    /* Each token is in the first that fits. The last one's alphabet holds all the others'. */
    fb_slice slices[FB_SLICE_COUNT];
    const fb_trie_node *unsliced;
    uint32_t most_chars; /* Of a sliced token. */
    /* [most_chars + 1][mask_words] The sliced tokens of at most n characters. */
    const uint32_t *within_chars;
    FB_LIST(fb_twin) twins;
};

static inline void fb_mask_set(uint32_t *mask, int32_t token)
{
    mask[(uint32_t)token / 32] |= 1u << (uint32_t)token % 32;
}

static inline bool fb_mask_has(const uint32_t *mask, int32_t token)
{
    return mask[(uint32_t)token / 32] >> (uint32_t)token % 32 & 1;
}

#include "grammar/token_index.h"

#include <stdlib.h>

#include "base/error.h"
#include "base/numbers.h"
#include "grammar/expression.h"
#include "text/parser.h"

#define ODD_SPACES "\\u1680\\u2000-\\u200A\\u2028\\u2029\\u202F\\u205F\\u3000\\uFEFF"
#define LETTER_OR_WIDE "[^\\x00-@\\[-`{-\\xA0" ODD_SPACES "]"
#define VISIBLE "[^\\x00-\\x20\"\\\\\\x7F-\\xA0" ODD_SPACES "]"
#define VISIBLE_OR_SPACE "[^\\x00-\\x1F\"\\\\\\x7F-\\xA0" ODD_SPACES "]"

/* Chosen so that common classes take in whole slices. Unusual spaces are left out, as \S and the
 * dot refuse some of them. All are plain characters, in the sense of fb_is_plain. */
static const struct {
    const char *alphabet;
    bool spaced;
} plans[FB_SLICE_COUNT] = {
    {"[a-z]", false}, {"[a-z]", true},           {"[A-Za-z]", false},    {"[A-Za-z]", true},
    {"[0-9]", false}, {LETTER_OR_WIDE, false},   {LETTER_OR_WIDE, true}, {VISIBLE, false},
    {VISIBLE, true},  {VISIBLE_OR_SPACE, false},
};

typedef struct {
    fb_text bytes;
    int32_t id;
    uint32_t chars;
} entry;

typedef FB_LIST(entry) entries;

typedef struct {
    fb_compiler c; /* Its arena becomes the index's. */
    const fb_token_list *list;
    fb_token_index *index;
} indexing;

static int compare_entries(const void *a, const void *b)
{
    return fb_text_compare(&((const entry *)a)->bytes, &((const entry *)b)->bytes);
}

/* Fills in the node for `count` sorted entries that share their first `depth` bytes. */
static void build_node(fb_trie_node *nodes, uint32_t *used, fb_trie_node *node, const entry *first,
                       size_t count, size_t depth)
{
    const entry *end = first + count;
    fb_trie_node *child = nodes + *used;

    node->token = -1;
    node->first_child = *used;
    if (first->bytes.length == depth) {
        node->token = first->id;
        node->most_chars = (uint8_t)first++->chars;
    }
    for (const entry *e = first; e < end; e++)
        node->child_count += e == first || e->bytes.data[depth] != e[-1].bytes.data[depth];
    *used += node->child_count;
    for (const entry *e = first; first < end; first = e, child++) {
        while (e < end && e->bytes.data[depth] == first->bytes.data[depth])
            e++;
        child->byte = (uint8_t)first->bytes.data[depth];
        build_node(nodes, used, child, first, (size_t)(e - first), depth + 1);
        node->most_chars = FB_MAX(node->most_chars, child->most_chars);
    }
}

static const fb_trie_node *build_trie(indexing *job, entries tokens)
{
    size_t node_count = 1, unique = 0;
    fb_text previous = {0};
    fb_trie_node *nodes;
    uint32_t used = 1;

    if (tokens.count)
        qsort(tokens.items, tokens.count, sizeof *tokens.items, compare_entries);
    for (size_t i = 0; i < tokens.count; i++) {
        entry e = tokens.items[i];
        size_t shared = 0;

        while (shared < previous.length && previous.data[shared] == e.bytes.data[shared])
            shared++;
        node_count += e.bytes.length - shared;
        previous = e.bytes;
        if (shared < e.bytes.length)
            tokens.items[unique++] = e;
        else
            FB_PUSH(&job->c, job->index->twins, (fb_twin){e.id, tokens.items[unique - 1].id});
    }
    nodes = FB_NEW(&job->c, fb_trie_node, node_count);
    if (unique)
        build_node(nodes, &used, nodes, tokens.items, unique, 0);
    return nodes;
}

/* Returns FB_SLICE_COUNT if no slice takes the token. Counts its characters if one does. */
static int choose_slice(const fb_charset *sets, entry *token)
{
    unsigned fitting = (1u << FB_SLICE_COUNT) - 1;
    uint32_t chars = 0;

    token->chars = FB_MANY_CHARS;
    if (fb_utf8_valid_length(token->bytes) < token->bytes.length)
        return FB_SLICE_COUNT;
    for (const char *at = token->bytes.data; at < token->bytes.data + token->bytes.length;
         chars++) {
        uint32_t character = fb_utf8_next(&at);

        for (int s = 0; s < FB_SLICE_COUNT; s++)
            if ((fitting >> s & 1) &&
                !(plans[s].spaced && chars == 0 ? character == ' '
                                                : fb_charset_has(sets[s], character)))
                fitting &= ~(1u << s);
    }
    if (!fitting || chars >= FB_MANY_CHARS)
        return FB_SLICE_COUNT;
    token->chars = chars;
    return __builtin_ctz(fitting);
}

static void check_id(indexing *job, int32_t id, int32_t lowest, const char *name)
{
    if (id < lowest || id >= job->list->count)
        fb_refuse(&job->c, "%s is %d, but there are %d tokens", name, id, job->list->count);
}

static void copy_tokens(indexing *job)
{
    const fb_token_list *list = job->list;
    fb_token_index *index = job->index;
    fb_text *tokens = FB_NEW(&job->c, fb_text, (size_t)list->count);
    int32_t *end_ids = FB_NEW(&job->c, int32_t, (size_t)list->end_count);
    size_t mask_words = FB_CEIL_DIV((size_t)list->count, 32);
    uint32_t *silent = FB_NEW(&job->c, uint32_t, mask_words);

    check_id(job, list->think_id, -1, "the id of <think>");
    check_id(job, list->think_end_id, -1, "the id of </think>");
    check_id(job, list->dsml_id, -1, "the id of the DSML token");
    for (int32_t id = 0; id < list->count; id++) {
        fb_text token = list->tokens[id];

        if (token.length == 0)
            fb_mask_set(silent, id);
        /* A token that holds the DSML marker's byte is not UTF-8, and so fits no grammar. */
        if (token.length == 0 || token.length > FB_MAX_TOKEN_BYTES ||
            (list->special && list->special[id]) ||
            memchr(token.data, FB_DSML_BYTE[0], token.length))
            continue;
        tokens[id] = (fb_text){
            memcpy(FB_NEW(&job->c, char, token.length), token.data, token.length), token.length};
    }
    if (list->think_id >= 0)
        tokens[list->think_id] = (fb_text){0};
    if (list->think_end_id >= 0)
        tokens[list->think_end_id] = (fb_text){0};
    if (list->dsml_id >= 0)
        tokens[list->dsml_id] = FB_TEXT(FB_DSML_BYTE);
    for (int32_t i = 0; i < list->end_count; i++) {
        check_id(job, list->end_ids[i], 0, "an end id");
        end_ids[i] = list->end_ids[i];
        tokens[end_ids[i]] = (fb_text){0};
    }
    *index = (fb_token_index){.count = list->count,
                              .end_count = list->end_count,
                              .think_id = list->think_id,
                              .think_end_id = list->think_end_id,
                              .dsml_id = list->dsml_id,
                              .end_ids = end_ids,
                              .tokens = tokens,
                              .silent = silent,
                              .mask_words = mask_words};
}

static void build_length_masks(indexing *job, const entries *by_slice)
{
    fb_token_index *index = job->index;
    size_t words = index->mask_words;
    uint32_t *masks = FB_NEW(&job->c, uint32_t, (index->most_chars + 1) * words);

    for (int s = 0; s < FB_SLICE_COUNT; s++)
        for (size_t i = 0; i < by_slice[s].count; i++)
            fb_mask_set(masks + by_slice[s].items[i].chars * words, by_slice[s].items[i].id);
    for (size_t i = 0; i < index->most_chars * words; i++)
        masks[i + words] |= masks[i];
    index->within_chars = masks;
}

static void build(void *argument)
{
    indexing *job = argument;
    fb_token_index *index = job->index;
    entries by_slice[FB_SLICE_COUNT + 1] = {0};
    fb_charset sets[FB_SLICE_COUNT];

    if (job->list->count <= 0 || job->list->end_count < 0)
        fb_refuse(&job->c, "the vocabulary is empty");
    copy_tokens(job);
    for (int s = 0; s < FB_SLICE_COUNT; s++)
        sets[s] =
            fb_regex_parse(fb_scanner_over(&job->c, fb_text_of(plans[s].alphabet)), FB_REGEX_WHOLE)
                ->parts.items[0]
                ->chars;
    for (int32_t id = 0; id < index->count; id++) {
        entry token = {index->tokens[id], id, 0};
        int s;

        if (token.bytes.length == 0)
            continue;
        s = choose_slice(sets, &token);
        FB_PUSH(&job->c, by_slice[s], token);
        if (s < FB_SLICE_COUNT)
            index->most_chars = FB_MAX(index->most_chars, token.chars);
    }
    build_length_masks(job, by_slice);
    for (int s = 0; s < FB_SLICE_COUNT; s++) {
        uint32_t *mask = FB_NEW(&job->c, uint32_t, index->mask_words);

        for (size_t i = 0; i < by_slice[s].count; i++)
            fb_mask_set(mask, by_slice[s].items[i].id);
        index->slices[s] = (fb_slice){fb_charset_utf8(&job->c, sets[s]), plans[s].spaced, mask,
                                      build_trie(job, by_slice[s])};
    }
    index->unsliced = build_trie(job, by_slice[FB_SLICE_COUNT]);
}

fb_status fb_token_index_create(const fb_token_list *list, fb_token_index **out, fb_error *err)
{
    indexing job = {.c.work_left = SIZE_MAX, .list = list, .index = calloc(1, sizeof *job.index)};
    fb_status status;

    *out = NULL;
    if (!job.index)
        return fb_fail(err, FB_NO_MEMORY, "no memory for the token index");
    status = fb_attempt(&job.c, build, &job);
    job.index->arena = job.c.arena;
    if (status == FB_OK) {
        *out = job.index;
        job.index = NULL;
    } else {
        fb_error_set(err, "token index: %s", job.c.error.message);
    }
    fb_token_index_free(job.index);
    return status;
}

static int32_t find_added(const fb_tokenizer *tokenizer, const char *spelling)
{
    int32_t id = fb_token_find(tokenizer, fb_text_of(spelling));

    return fb_token_kind_of(tokenizer, id) >= FB_TOKEN_ADDED ? id : -1;
}

fb_status fb_token_index_from_tokenizer(const fb_tokenizer *tokenizer, int32_t vocab_size,
                                        const int32_t *end_ids, int32_t end_count,
                                        fb_token_index **out, fb_error *err)
{
    fb_text *tokens = calloc((size_t)vocab_size, sizeof *tokens);
    bool *special = calloc((size_t)vocab_size, sizeof *special);
    fb_token_list list = {.tokens = tokens,
                          .special = special,
                          .count = vocab_size,
                          .end_ids = end_ids,
                          .end_count = end_count,
                          .think_id = find_added(tokenizer, FB_THINK),
                          .think_end_id = find_added(tokenizer, FB_END_THINK),
                          .dsml_id = find_added(tokenizer, FB_DSML)};
    fb_status status;

    *out = NULL;
    for (int32_t id = 0; tokens && special && id < vocab_size; id++) {
        fb_token_kind kind = fb_token_kind_of(tokenizer, id);

        special[id] = kind != FB_TOKEN_ORDINARY;
        if (kind != FB_TOKEN_SPECIAL)
            tokens[id] = fb_token_bytes(tokenizer, id);
    }
    status = tokens && special ? fb_token_index_create(&list, out, err)
                               : fb_fail(err, FB_NO_MEMORY, "no memory for the token index");
    free(tokens);
    free(special);
    return status;
}

void fb_token_index_free(fb_token_index *index)
{
    if (index)
        fb_arena_free(&index->arena);
    free(index);
}

size_t fb_token_index_mask_words(const fb_token_index *index)
{
    return index->mask_words;
}

/* Constrained output: from a regex, a JSON Schema, a GBNF grammar or a set of tools to token masks.
 *
 * A token index and a grammar are read-only once made, so threads may share them. A matcher follows
 * one sample; one thread uses it at a time, and different matchers never wait for each other. What
 * a matcher answers depends only on its grammar, its index and the calls made on it.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "text/tokenizer.h"

typedef struct fb_token_index fb_token_index;
typedef struct fb_grammar fb_grammar;
typedef struct fb_grammar_cache fb_grammar_cache;
typedef struct fb_matcher fb_matcher;

/* The vocabulary */

typedef struct {
    const fb_text *tokens; /* [count] What each id shows as. Empty for those that are dropped. */
    const bool *special;   /* [count] Added tokens, which no grammar takes as text. May be NULL. */
    int32_t count;
    const int32_t *end_ids; /* [end_count] The ids that end a sequence. */
    int32_t end_count;
    int32_t think_id, think_end_id, dsml_id; /* <think>, </think> and ｜DSML｜, or -1. */
} fb_token_list;

/* Copies what it needs. The caller owns *out, which must outlive the matchers that use it. */
fb_status fb_token_index_create(const fb_token_list *list, fb_token_index **out, fb_error *err);

/* The same for a tokenizer's tokens, padded or cut to a model's vocab_size. */
fb_status fb_token_index_from_tokenizer(const fb_tokenizer *tokenizer, int32_t vocab_size,
                                        const int32_t *end_ids, int32_t end_count,
                                        fb_token_index **out, fb_error *err);
void fb_token_index_free(fb_token_index *index); /* Accepts NULL. */

/* The length of a mask: one bit a token, rounded up to whole words. */
size_t fb_token_index_mask_words(const fb_token_index *index);

/* Grammars */

/* FB_INVALID names what cannot be enforced and its place, or the limit that was passed.
 * The caller owns one reference to *out. */
fb_status fb_grammar_compile(const fb_constraint *constraint, fb_grammar **out, fb_error *err);
fb_grammar *fb_grammar_retain(fb_grammar *grammar);
void fb_grammar_release(fb_grammar *grammar); /* Accepts NULL. */

/* Sets *matches to whether `text` is a whole answer, and *viable_bytes to the length of its longest
 * prefix that some answer starts with. */
fb_status fb_grammar_check(const fb_grammar *grammar, fb_text text, bool *matches,
                           size_t *viable_bytes, fb_error *err);

/* Keeps the most recently used grammars, up to about capacity_bytes. Threads may share it. */
fb_status fb_grammar_cache_create(size_t capacity_bytes, fb_grammar_cache **out, fb_error *err);
void fb_grammar_cache_free(fb_grammar_cache *cache); /* Accepts NULL. Grammars may outlive it. */

/* fb_grammar_compile through the cache. No lock is held while compiling. */
fb_status fb_grammar_cache_compile(fb_grammar_cache *cache, const fb_constraint *constraint,
                                   fb_grammar **out, fb_error *err);

/* Matchers */

/* Where the prompt leaves the model. */
typedef enum {
    FB_MATCH_FROM_CONTENT,
    FB_MATCH_FROM_REASONING, /* Free text up to </think>, or up to a calls block. */
    FB_MATCH_FROM_CALLS,     /* The prompt ends in "<｜DSML｜ calls>\n". */
    FB_MATCH_FROM_OPENING,   /* Content, unless the first token is <think>. */
} fb_match_start;

typedef enum {
    FB_MATCH_OPEN,     /* The text must go on. */
    FB_MATCH_COMPLETE, /* The text may end here: the mask allows the end ids, and perhaps more. */
    FB_MATCH_ENDED,    /* An end id was accepted. Only end ids may follow. */
} fb_match_progress;

enum { FB_MATCHER_MAX_ROLLBACK = 64 };

/* Takes its own reference to the grammar. The caller owns *out. */
fb_status fb_matcher_create(fb_grammar *grammar, const fb_token_index *index, fb_match_start start,
                            fb_matcher **out, fb_error *err);
void fb_matcher_free(fb_matcher *matcher); /* Accepts NULL. */

/* True if every token may come next, so that no mask is needed. Costs a comparison. */
bool fb_matcher_allows_all(const fb_matcher *matcher);

/* Writes fb_token_index_mask_words() words: bit id % 32 of word id / 32 is set if that token may
 * come next. Fails with FB_INVALID at a dead end, where the vocabulary has no token that fits, and
 * when the grammar passes its limit of work or memory. That should fail this request alone. */
fb_status fb_matcher_fill_mask(fb_matcher *matcher, uint32_t *mask, fb_error *err);

/* Advances by one token. If the mask would not allow it, as with a wrong draft, *allowed is false
 * and nothing changes. Needs no mask to have been filled. Fails only at a limit. */
fb_status fb_matcher_accept(fb_matcher *matcher, int32_t token, bool *allowed, fb_error *err);

/* Takes back the last `count` accepted tokens. Only the latest FB_MATCHER_MAX_ROLLBACK are kept. */
void fb_matcher_rollback(fb_matcher *matcher, size_t count);

fb_match_progress fb_matcher_progress(const fb_matcher *matcher);

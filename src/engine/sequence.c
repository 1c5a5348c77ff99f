#include "engine/sequence.h"

#include <stdlib.h>
#include <string.h>

#include "finback.h"

bool fb_sequence_init(fb_sequence *sequence, const int32_t *prompt, int32_t length,
                      int32_t max_length)
{
    size_t positions = (size_t)max_length + FB_MAX_DRAFTS + 1;
    size_t pages = positions / FB_PAGE_TOKENS + 1;

    *sequence = (fb_sequence){
        .tokens = malloc(positions * sizeof *sequence->tokens),
        .length = length,
        .reused = -1,
        .pages = calloc(pages, sizeof *sequence->pages),
        .windows = calloc(pages, sizeof *sequence->windows),
        .names = malloc(pages * sizeof *sequence->names),
        .snapshots = calloc(pages, sizeof *sequence->snapshots),
    };
    if (!sequence->tokens || !sequence->pages || !sequence->windows || !sequence->names ||
        !sequence->snapshots)
        return false;
    memcpy(sequence->tokens, prompt, length * sizeof *prompt);
    return true;
}

void fb_sequence_destroy(fb_sequence *sequence)
{
    free(sequence->tokens);
    free(sequence->pages);
    free(sequence->windows);
    free(sequence->names);
    free(sequence->snapshots);
}

/* Those that start in the page. Later pages have them through its name. */
static void add_images(fb_sha256 *hash, const fb_sequence *sequence, int32_t page)
{
    for (int32_t i = 0; i < sequence->image_count; i++) {
        const fb_placed_image *image = &sequence->images[i];

        if (image->first / FB_PAGE_TOKENS != page)
            continue;
        fb_sha256_add(hash, &image->first, sizeof image->first);
        fb_sha256_add(hash, &image->canvas.digest, sizeof image->canvas.digest);
    }
}

void fb_sequence_name_pages(fb_sequence *sequence)
{
    for (int32_t page = sequence->name_count; page < sequence->length / FB_PAGE_TOKENS; page++) {
        fb_sha256 hash;

        fb_sha256_start(&hash);
        fb_sha256_add(&hash, page ? &sequence->names[page - 1] : &sequence->root,
                      sizeof(fb_digest));
        fb_sha256_add(&hash, sequence->tokens + page * FB_PAGE_TOKENS,
                      FB_PAGE_TOKENS * sizeof *sequence->tokens);
        add_images(&hash, sequence, page);
        sequence->names[sequence->name_count++] = fb_sha256_finish(&hash);
    }
}

void fb_sequence_copy_names(fb_sequence *sequence, const fb_sequence *from)
{
    sequence->root = from->root;
    sequence->name_count = from->name_count;
    memcpy(sequence->names, from->names, from->name_count * sizeof *from->names);
}

/* The same bits on both sides of every size at which a kernel might change.
 *
 * Only the real widths reach the split kernels, and only a GPU runs them in time. The CPU goes
 * through the same steps on the small models.
 */
#include "engine/harness.h"

typedef struct {
    int32_t every, rows, sequences; /* Every size up to the first is tried. */
    int32_t context;                /* The real pool of candidates matters from 16,384 on. */
} extent;

static int32_t next_size(int32_t size, int32_t every)
{
    int32_t stride = size < 512 ? 32 : size < 2048 ? 128 : 1024;

    return size < every || size % stride == 0 ? size + 1 : FB_ROUND_UP(size, stride);
}

/* Names each size as it goes, so that a failure shows where. */
static void try_chunks(extent most)
{
    fb_request request = request_for(random_tokens(2 * most.rows), 2 * most.rows, 0);

    request.prompt_logprobs = 1;

    const answer *whole = complete(&request);

    print_message("rows:");
    for (int32_t rows = 1; rows <= most.rows; rows = next_size(rows, most.every)) {
        print_message(" %d", rows);
        request.prompt_count = 2 * rows;
        set_rig((fb_rig){.rows = rows});
        assert_same_logprobs(complete(&request)->prompt_logprobs, whole->prompt_logprobs,
                             2 * rows - 1, 1);
    }
    print_message("\n");
}

/* The samples share all of the prompt but its last token, so a batch costs only its own rows. */
static void try_batches(extent most, fb_request request, const answer *expected)
{
    print_message("sequences:");
    for (request.n = 1; request.n < most.sequences; request.n = next_size(request.n, most.every)) {
        print_message(" %d", request.n);
        assert_same(complete(&request), expected, request.n);
    }
    print_message("\n");
}

static void try_drafts(fb_request request, const answer *expected)
{
    request.n = 1;
    for (int32_t drafts = 1; drafts <= fb_engine_info(engine)->max_drafts; drafts++) {
        answer *drafted = submit(&request, NULL);

        drafted->script = expected;
        set_rig((fb_rig){.fixed = true, .fixed_drafts = drafts, .revise = follow_script});
        drain();
        assert_same(drafted, expected, 1);
        assert_true(drafted->outputs_of_size[drafts + 1] > 0);
        set_rig((fb_rig){.fixed = true, .fixed_drafts = drafts}); /* These are rejected. */
        assert_same(complete(&request), expected, 1);
    }
}

static void every_size_gives_the_same_bits(void **state)
{
    bool wide = subject.model == MODEL_WIDE || subject.model == MODEL_WIDE_DENSE;
    extent most = wide ? (extent){72, 4097, 770, 17025} : (extent){17, 129, 34, 513};
    fb_options options = plain_options();

    (void)state;
    options.no_speculation = options.no_prefix_caching = false;
    options.max_model_len = most.context + 8;
    options.max_num_seqs = most.sequences;
    options.max_num_batched_tokens = 2 * most.rows;
    options.cache_bytes = wide ? (uint64_t)4 << 30 : options.cache_bytes;
    reopen(&options);
    try_chunks(most);

    fb_request request = request_for(random_tokens(most.context), most.context, 8);

    request.top_p = 0.95f;
    set_rig((fb_rig){.fixed = true});

    const answer *longer = complete(&request);

    try_drafts(request, longer);
    for (int32_t rows = most.rows; rows > most.rows / 16; rows /= 3) {
        fb_request cold = request;

        cold.cache_salt = (fb_text){(const char *)&rows, sizeof rows};
        set_rig((fb_rig){.fixed = true, .rows = rows});
        assert_same(complete(&cold), longer, 1);
    }

    request.n = most.sequences;
    request.max_tokens = 2;
    set_rig((fb_rig){.fixed = true});
    try_batches(most, request, complete(&request));
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        subject_test(every_size_gives_the_same_bits, TINY, CPU),
        subject_test(every_size_gives_the_same_bits, DENSE, CPU),
        subject_test(every_size_gives_the_same_bits, WIDE, CUDA),
        subject_test(every_size_gives_the_same_bits, WIDE_DENSE, CUDA),
    };

    return run_subject_tests(tests, argc, argv);
}

/* A request's result does not depend on what else the engine is doing. */
#include "engine/harness.h"

static void batches_chunks_threads_and_preemption_change_nothing(void **state)
{
    workload work = make_workload(16);
    fb_options options = plain_options();

    (void)state;
    assert_workload_repeats(&work);
    set_rig((fb_rig){.rows = 1});
    assert_workload_repeats(&work);
    set_rig((fb_rig){.rows = 37, .overlap = true});
    assert_workload_repeats(&work);

    options.threads = 3;
    options.max_num_batched_tokens = 129;
    reopen(&options);
    assert_workload_repeats(&work);

    options = plain_options();
    options.max_model_len = 512;
    squeeze_cache(&options, 5);
    reopen(&options);
    assert_workload_repeats(&work);
    assert_true(fb_engine_stats(engine).preemptions > 0);
}

static void scoring_gives_what_generation_gave(void **state)
{
    enum { PROMPT = 111, ANSWER = 40 };
    fb_options options = plain_options();

    (void)state;
    options.no_speculation = options.no_prefix_caching = false;
    reopen(&options);

    int32_t *tokens = random_tokens(PROMPT + ANSWER);
    fb_request request = request_for(tokens, PROMPT, ANSWER);

    request.top_p = 0.9f;
    request.presence_penalty = 1;

    const answer *generated = complete(&request);

    memcpy(tokens + PROMPT, generated->tokens, ANSWER * sizeof *tokens);
    request = request_for(tokens, PROMPT + ANSWER, 0);
    request.prompt_logprobs = generated->top;

    const answer *scored = complete(&request);

    assert_int_equal(scored->count, 0);
    assert_int_equal(scored->end.finish, FB_FINISH_LENGTH);
    assert_int_equal(scored->end.cached_tokens, 0);
    assert_same_logprobs(scored->prompt_logprobs + PROMPT - 1, generated->logprobs, ANSWER,
                         generated->top);
}

static void six_birds_alone_among_others_and_after_a_restart(void **state)
{
    fb_options options = plain_options();

    (void)state;
    options.no_speculation = options.no_prefix_caching = false;
    for (int temperature = 0; temperature <= 1; temperature++) {
        reopen(&options);

        fb_request birds = chat_request("List six birds.", false, 24);
        const answer *crowded = NULL;

        birds.temperature = (float)temperature;

        const answer *alone = complete(&birds);

        for (int32_t i = 0; i < 32; i++) {
            fb_request other = request_for(random_tokens(i + 1), i + 1, 1 + i % 9);
            const answer *answers = submit(i == 20 ? &birds : &other, NULL);

            crowded = i == 20 ? answers : crowded;
        }
        drain();
        assert_same(crowded, alone, 1);
        reopen(&options);
        assert_same(complete(&birds), alone, 1);
        assert_true(fb_engine_stats(engine).drafts > 0);
    }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        on_both(batches_chunks_threads_and_preemption_change_nothing, TINY),
        on_both(batches_chunks_threads_and_preemption_change_nothing, DENSE),
        on_both(scoring_gives_what_generation_gave, TINY),
        on_both(scoring_gives_what_generation_gave, DENSE),
        on_both(six_birds_alone_among_others_and_after_a_restart, TINY),
    };

    return run_subject_tests(tests, argc, argv);
}

/* Speculation changes the speed and nothing else. */
#include "engine/harness.h"

enum { BLOCK = 5 };

static fb_options speculative_options(void)
{
    fb_options options = plain_options();

    options.no_speculation = false;
    return options;
}

static void the_drafter_changes_nothing(void **state)
{
    workload work = make_workload(24);
    fb_options options = speculative_options();

    (void)state;
    reopen(&options);
    set_rig((fb_rig){.fixed = true, .fixed_drafts = BLOCK, .overlap = true});

    const int32_t *sizes = assert_workload_repeats(&work);
    fb_stats stats = fb_engine_stats(engine);

    for (int32_t position = 0; position < BLOCK; position++) {
        uint64_t reached = position == 0 ? stats.drafts : stats.accepted[position - 1];

        print_message("draft %d: %d of %d accepted\n", position + 1, (int)stats.accepted[position],
                      (int)reached);
        assert_in_range(stats.accepted[position], 1, reached - 1);
        assert_true(sizes[position + 1] > 0);
    }
    set_rig((fb_rig){.fixed = true, .fixed_drafts = 2, .rows = 29});
    assert_workload_repeats(&work);
    set_rig((fb_rig){0});
    assert_workload_repeats(&work);

    options.max_model_len = 512;
    options.no_prefix_caching = false;
    squeeze_cache(&options, 5);
    reopen(&options);
    set_rig((fb_rig){.fixed = true, .fixed_drafts = BLOCK});
    assert_workload_repeats(&work);
    assert_true(fb_engine_stats(engine).preemptions > 0);
}

static int32_t right_drafts;

static void err_after_some(void *user, int32_t position, int32_t count, int32_t *drafts,
                           float *confidences)
{
    follow_script(user, position, count, drafts, confidences);
    if (right_drafts < count)
        drafts[right_drafts] ^= 1;
}

/* From an odd and an even length, over the window's and the page's edge, to the context's end. */
static void every_length_is_accepted_and_rejected_at_every_place(void **state)
{
    fb_options options = speculative_options();

    (void)state;
    options.max_model_len = 141;
    reopen(&options);
    for (int32_t length = 121; length <= 122; length++) {
        fb_request request = request_for(random_tokens(length), length, -1);

        request.frequency_penalty = -1.5f;
        request.repetition_penalty = 1.1f;
        set_rig((fb_rig){.fixed = true});

        const answer *expected = complete(&request);

        assert_int_equal(length + expected->count, options.max_model_len);
        for (int32_t drafts = 1; drafts <= BLOCK; drafts++)
            for (right_drafts = drafts < BLOCK ? drafts : 0; right_drafts <= drafts;
                 right_drafts++) {
                answer *drafted = submit(&request, NULL);

                drafted->script = expected;
                set_rig((fb_rig){.fixed = true, .fixed_drafts = drafts, .revise = err_after_some});
                drain();
                assert_same(drafted, expected, 1);
                assert_true(drafted->outputs_of_size[right_drafts + 1] >=
                            (expected->count - 1) / (right_drafts + 1));
            }
    }
}

/* The answer with every draft right, after checking it against the one without drafts. */
static const answer *complete_with_right_drafts(const fb_request *request, const answer *script)
{
    answer *drafted;

    set_rig((fb_rig){.fixed = true});

    const answer *plain = complete(request);

    for (int overlap = 0; overlap <= 1; overlap++) {
        uint64_t accepted = fb_engine_stats(engine).accepted[1];

        set_rig((fb_rig){
            .fixed = true, .fixed_drafts = BLOCK, .revise = follow_script, .overlap = overlap});
        drafted = submit(request, NULL);
        drafted->script = script;
        drain();
        assert_same(drafted, plain, 1);
        assert_true(fb_engine_stats(engine).accepted[1] > accepted);
    }
    return drafted;
}

static void a_stop_inside_accepted_drafts_ends_the_answer_there(void **state)
{
    fb_options options = speculative_options();
    fb_text stop = fb_text_of(" green");

    (void)state;
    reopen(&options);

    fb_request request = chat_request("Name colours.", false, 40);

    request.ignore_eos = false;
    request.constraint = (fb_constraint){.answer = FB_ANSWER_REGEX,
                                         .source = fb_text_of("red green blue pink grey")};

    const answer *script = complete(&request), *stopped;

    request.stops = &stop;
    request.stop_count = 1;
    stopped = complete_with_right_drafts(&request, script);
    assert_string_equal(stopped->parts[FB_DELTA_CONTENT].data, "red");
    assert_int_equal(stopped->end.finish, FB_FINISH_STOP_STRING);
    request.max_tokens = stopped->count + 2;
    assert_same(complete_with_right_drafts(&request, script), stopped, 1);

    request.stop_count = 0;
    request.constraint.source = fb_text_of("red");
    request.ignore_eos = true;
    set_rig((fb_rig){0});
    script = complete(&request);
    request.ignore_eos = false;
    stopped = complete_with_right_drafts(&request, script);
    assert_string_equal(stopped->parts[FB_DELTA_CONTENT].data, "red");
    assert_int_equal(stopped->end.finish, FB_FINISH_STOP);
    assert_true(stopped->count < script->count);
}

static void the_option_caps_the_drafts(void **state)
{
    fb_options options = speculative_options();

    (void)state;
    options.num_speculative_tokens = 2;
    reopen(&options);

    fb_request request = request_for(random_tokens(9), 9, 20);

    set_rig((fb_rig){.fixed = true, .fixed_drafts = BLOCK});
    complete(&request);
    assert_int_equal(fb_engine_info(engine)->max_drafts, 2);
    assert_true(fb_engine_stats(engine).drafted[1] > 0);
    assert_int_equal(fb_engine_stats(engine).drafted[2], 0);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        on_both(the_drafter_changes_nothing, TINY),
        on_both(every_length_is_accepted_and_rejected_at_every_place, TINY),
        on_both(a_stop_inside_accepted_drafts_ends_the_answer_there, TINY),
        on_tiny(the_option_caps_the_drafts),
    };

    return run_subject_tests(tests, argc, argv);
}

#include "engine/harness.h"

#include <unistd.h>

#include "backend/dummy.h"
#include "engine/scheduler.h"
#include "model/rig.h"
#include "scratch.h"

#define DENSE_CONFIG                                                                               \
    "{\"model_type\": \"qwen3\", \"num_hidden_layers\": 2, \"max_position_embeddings\": 32768, "   \
    "\"eos_token_id\": 1, "

static const char *const dense_configs[] = {
    [MODEL_DENSE] = DENSE_CONFIG "\"vocab_size\": 512, \"hidden_size\": 128, \"head_dim\": 32, "
                                 "\"intermediate_size\": 256, \"num_attention_heads\": 4, "
                                 "\"num_key_value_heads\": 2}",
    [MODEL_WIDE_DENSE] = DENSE_CONFIG "\"vocab_size\": 151936, \"hidden_size\": 2560, "
                                      "\"intermediate_size\": 9728, \"num_attention_heads\": 32, "
                                      "\"num_key_value_heads\": 8}",
};

static const char wide_patch[] =
    "{'text_config': {'num_hidden_layers': 6, 'compress_ratios': [0, 2, 2, 1, 1, 1, 0, 0, 0],"
    "'kv_source_layer_ids': [1, 3], 'index_source_layer_ids': [1, 3, 5],"
    "'candidate_source_layer_id': 3, 'dspark_target_layer_ids': [3, 4, 5],"
    "'engram_layer_ids': [1, 3], 'engram_vocab_size': 1000,"
    "'engram_num_embeddings': [25874, 30058]}}";

static const char shallow_patch[] =
    "{'text_config': {'num_hidden_layers': 2, 'compress_ratios': [0, 1, 0, 0, 0],"
    "'kv_source_layer_ids': [1], 'index_source_layer_ids': [1], 'candidate_source_layer_id': 1,"
    "'dspark_target_layer_ids': [1], 'engram_layer_ids': [1], 'engram_num_embeddings': [204]}}";

fb_engine *engine;
test_subject subject;

static struct {
    char *folder;
    fb_path model;
    int32_t folder_count;
    uint64_t random;
    void **blocks;
    size_t block_count, block_capacity;
    answer **answers;
    size_t answer_count, answer_capacity;
} own;

void *test_alloc(size_t count, size_t item_bytes)
{
    void *block = calloc(count + 1, item_bytes);

    assert_non_null(block);
    assert_true(FB_GROW(own.blocks, own.block_capacity, own.block_count + 1));
    return own.blocks[own.block_count++] = block;
}

const char *test_folder(void)
{
    fb_path *path = test_alloc(1, sizeof *path);

    assert_ok(fb_path_format(path, &err, "%s/%d", own.folder, own.folder_count++));
    return path->text;
}

uint32_t test_random(uint32_t below)
{
    return fb_dummy_hash(2, own.random++) % below;
}

static void write_shallow_model(const char *folder)
{
    char *tokenizer = realpath(TINY "/tokenizer.json", NULL);

    write_config(folder, TINY, shallow_patch);
    assert_int_equal(symlink(tokenizer, scratch_path(folder, "tokenizer.json").text), 0);
    free(tokenizer);
}

int harness_begin(void **state)
{
    subject = *(test_subject *)*state;
    if (scratch_create((void **)&own.folder) != 0)
        return -1;
    own.model = scratch_path(own.folder, ".");
    if (subject.model == MODEL_TINY)
        own.model = scratch_path(".", TINY);
    else if (subject.model == MODEL_SHALLOW)
        write_shallow_model(own.model.text);
    else if (subject.model == MODEL_WIDE)
        write_config(own.model.text, RANK8, wide_patch);
    else
        scratch_write(own.model.text, "config.json", dense_configs[subject.model]);
    return 0;
}

int harness_end(void **state)
{
    int result;

    (void)state;
    fb_engine_close(engine);
    engine = NULL;
    for (size_t i = 0; i < own.answer_count; i++)
        for (size_t kind = 0; kind < FB_COUNT(own.answers[i]->parts); kind++)
            fb_buffer_free(&own.answers[i]->parts[kind]);
    for (size_t i = 0; i < own.block_count; i++)
        free(own.blocks[i]);
    free(own.blocks);
    free(own.answers);
    result = scratch_remove((void **)&own.folder);
    memset(&own, 0, sizeof own);
    return result;
}

fb_options plain_options(void)
{
    if (subject.device == FB_DEVICE_CUDA && !(WITH_CUDA && fb_gpu_present())) {
        print_message("skipped: no GPU, or a build without CUDA\n");
        skip();
    }
    return (fb_options){.model = own.model.text,
                        .dummy_weights = subject.model != MODEL_TINY,
                        .device = subject.device,
                        .threads = 1,
                        .data_parallel_size = 1,
                        .max_model_len = 1024,
                        .max_num_seqs = 32,
                        .max_num_batched_tokens = 1024,
                        .cache_bytes = 128 << 20,
                        .no_host_cache = true,
                        .no_speculation = true,
                        .no_prefix_caching = true};
}

void squeeze_cache(fb_options *options, int32_t pages)
{
    fb_model_info info;

    assert_ok(fb_model_describe(options->model, !options->no_speculation, &info, &err));
    options->cache_bytes =
        pages * info.page_bytes + FB_MIN_WINDOWS(options->max_num_seqs) * info.window_page_bytes;
}

void reopen(const fb_options *options)
{
    fb_engine_close(engine);
    assert_ok(fb_engine_open(options, &engine, &err));
}

void set_rig(fb_rig settings)
{
    fb_rig_set(engine, &settings);
}

int32_t *random_tokens(int32_t count)
{
    int32_t *tokens = test_alloc(count, sizeof *tokens);

    for (int32_t i = 0; i < count; i++)
        tokens[i] = (int32_t)test_random(fb_engine_info(engine)->vocab_size);
    return tokens;
}

fb_request request_for(const int32_t *prompt, int32_t count, int32_t max_tokens)
{
    fb_request request = fb_request_defaults();

    request.prompt = prompt;
    request.prompt_count = count;
    request.max_tokens = max_tokens;
    request.has_seed = request.ignore_eos = true;
    request.seed = 11;
    request.logprobs = 3;
    return request;
}

fb_request chat_request(const char *message, bool thinking, int32_t max_tokens)
{
    fb_conversation conversation = {.messages = &(fb_message){.content = fb_text_of(message)},
                                    .message_count = 1,
                                    .thinking = thinking ? FB_THINKING_ON : FB_THINKING_OFF};
    fb_request request = request_for(NULL, 0, max_tokens);
    fb_tokens prompt = {0};

    assert_ok(fb_render(fb_engine_codec(engine), &conversation, &prompt, &request.format, &err));
    request.prompt = memcpy(test_alloc(prompt.count, sizeof *prompt.ids), prompt.ids,
                            prompt.count * sizeof *prompt.ids);
    request.prompt_count = prompt.count;
    free(prompt.ids);
    return request;
}

answer *submit(const fb_request *request, uint64_t *id)
{
    int32_t most =
        request->max_tokens < 0 ? fb_engine_info(engine)->plan.max_model_len : request->max_tokens;
    answer *answers = test_alloc(request->n, sizeof *answers);
    fb_request copy = *request;

    assert_true(FB_GROW(own.answers, own.answer_capacity, own.answer_count + request->n));
    for (answer *each = answers; each < answers + request->n; each++) {
        own.answers[own.answer_count++] = each;
        each->tokens = test_alloc(most, sizeof *each->tokens);
        each->logprobs = test_alloc(most, sizeof *each->logprobs);
        each->top = request->logprobs;
        each->prompt_top = request->prompt_logprobs;
        each->end.prompt_tokens = (int32_t)request->prompt_count;
        for (size_t kind = 0; kind < FB_COUNT(each->parts); kind++)
            fb_buffer_puts(&each->parts[kind], "");
    }
    copy.user = answers;
    assert_ok(fb_submit(engine, &copy, id, &err));
    return answers;
}

static void record(const fb_output *output)
{
    answer *to = (answer *)output->user + output->sample;

    assert_int_equal(to->end.finish, FB_FINISH_NONE);
    assert_true(output->token_count > 0 || output->finish != FB_FINISH_NONE);
    assert_int_equal(output->logprobs != NULL, to->top >= 0);
    if (output->prompt_logprobs) {
        size_t count = output->prompt_tokens - 1;

        assert_int_equal(to->count, 0);
        to->prompt_logprobs = memcpy(test_alloc(count, sizeof(fb_logprobs)),
                                     output->prompt_logprobs, count * sizeof(fb_logprobs));
    }
    for (size_t i = 0; i < output->token_count; i++, to->count++) {
        to->tokens[to->count] = output->tokens[i];
        if (output->logprobs)
            to->logprobs[to->count] = output->logprobs[i];
    }
    assert_int_equal(output->completion_tokens, to->count);
    for (const fb_delta *delta = output->deltas; delta < output->deltas + output->delta_count;
         delta++)
        fb_buffer_add(&to->parts[delta->kind], delta->text.data, delta->text.length);
    if (output->finish == FB_FINISH_ERROR)
        snprintf(to->error.message, sizeof to->error.message, "%s", output->message);
    to->outputs_of_size[output->token_count]++;
    to->end = *output;
}

void step_once(void)
{
    const fb_output *outputs;
    size_t count;

    assert_ok(fb_step(engine, &outputs, &count, &err));
    for (size_t i = 0; i < count; i++)
        record(&outputs[i]);
}

void drain(void)
{
    while (fb_wait(engine, 0))
        step_once();

    fb_stats stats = fb_engine_stats(engine);

    assert_int_equal(stats.running + stats.waiting, 0);
    assert_true(stats.cache_usage == 0);
}

answer *complete(const fb_request *request)
{
    answer *answers = submit(request, NULL);

    drain();
    return answers;
}

void assert_same_logprobs(const fb_logprobs *a, const fb_logprobs *b, int32_t count, int32_t top)
{
    for (int32_t i = 0; top >= 0 && i < count; i++) {
        if (a[i].token != b[i].token || a[i].logprob != b[i].logprob)
            fail_msg("at %d of %d: token %d at %.9g, against %d at %.9g", i, count, a[i].token,
                     a[i].logprob, b[i].token, b[i].logprob);
        assert_memory_equal(a[i].top_tokens, b[i].top_tokens, top * sizeof(int32_t));
        assert_memory_equal(a[i].top_logprobs, b[i].top_logprobs, top * sizeof(float));
    }
}

void assert_same(const answer *a, const answer *b, int32_t count)
{
    for (const answer *end = a + count; a < end; a++, b++) {
        assert_string_equal(a->error.message, b->error.message);
        assert_int_not_equal(a->end.finish, FB_FINISH_NONE);
        assert_int_equal(a->prompt_logprobs != NULL, a->prompt_top >= 0);
        assert_same_logprobs(a->prompt_logprobs, b->prompt_logprobs, a->end.prompt_tokens - 1,
                             a->prompt_top);
        assert_same_logprobs(a->logprobs, b->logprobs, FB_MIN(a->count, b->count), a->top);
        assert_int_equal(a->count, b->count);
        assert_memory_equal(a->tokens, b->tokens, a->count * sizeof *a->tokens);
        assert_int_equal(a->end.finish, b->end.finish);
        assert_int_equal(a->end.reasoning_tokens, b->end.reasoning_tokens);
        for (size_t kind = 0; kind < FB_COUNT(a->parts); kind++) {
            assert_int_equal(a->parts[kind].length, b->parts[kind].length);
            assert_memory_equal(a->parts[kind].data, b->parts[kind].data, a->parts[kind].length);
        }
    }
}

void follow_script(void *user, int32_t position, int32_t count, int32_t *drafts, float *confidences)
{
    const answer *self = user;
    int32_t first = position - self->end.prompt_tokens;

    (void)confidences;
    for (int32_t i = 0; i < count && first + i < self->script->count; i++)
        drafts[i] = self->script->tokens[first + i];
}

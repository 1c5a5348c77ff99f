/* Times whole decode steps of two ranks that share a device, and says how much slower those are in
 * which experts move. The weights are dummies. Half of the sequences repeat one token, which skews
 * the routing, and each round of requests has another.
 *
 *     time_moves MODEL SECONDS
 */
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/system.h"
#include "engine/engine.h"

/* ROWS is a rank's, and near the fewest at which experts move: there a move weighs most. */
enum { RANKS = 2, ROWS = 192, ROUND_STEPS = 64, MOST_STEPS = 4096, NEIGHBOURS = 4 };

typedef struct {
    double ms;
    int32_t round;
    bool moved;
} timed_step;

static timed_step steps[MOST_STEPS];
static int32_t step_count;

static fb_status submit_round(fb_engine *engine, int32_t round, fb_error *err)
{
    int32_t vocab_size = fb_engine_info(engine)->vocab_size;
    fb_bias favourite = {(round + 10) % vocab_size, 100};

    for (int32_t i = 0; i < RANKS * ROWS; i++) {
        bool repeats = i < RANKS * ROWS / 2;
        int32_t token = repeats ? favourite.token : i % vocab_size;
        fb_request request = fb_request_defaults();

        request.prompt = &token;
        request.prompt_count = 1;
        request.max_tokens = ROUND_STEPS;
        request.has_seed = request.ignore_eos = true;
        request.seed = round * RANKS * ROWS + i;
        request.biases = &favourite;
        request.bias_count = repeats;
        FB_TRY(fb_submit(engine, &request, NULL, err));
    }
    return FB_OK;
}

/* Waits for the device too, so that a move's time falls in the step that queued it. */
static fb_status time_step(fb_engine *engine, timed_step *out, fb_error *err)
{
    uint64_t moves = fb_engine_stats(engine).expert_moves;
    double start = fb_system_seconds();
    const fb_output *outputs;
    size_t count;

    FB_TRY(fb_step(engine, &outputs, &count, err));
    for (int32_t rank = 0; rank < RANKS; rank++) {
        fb_backend *backend = fb_front_rank(engine->front, rank)->backend;

        backend->exchange->drain(backend);
    }
    out->ms = (fb_system_seconds() - start) * 1e3;
    out->moved = fb_engine_stats(engine).expert_moves > moves;
    return FB_OK;
}

/* A round's first step also takes its requests in, so it is left out. */
static fb_status time_rounds(fb_engine *engine, double seconds, fb_error *err)
{
    double end = fb_system_seconds() + seconds;

    for (int32_t round = 0; step_count + ROUND_STEPS <= MOST_STEPS; round++) {
        FB_TRY(submit_round(engine, round, err));
        for (int32_t i = 0; fb_wait(engine, 0); i++) {
            timed_step step = {.round = round};

            if (fb_system_seconds() > end)
                return FB_OK;
            FB_TRY(time_step(engine, &step, err));
            if (i > 0 && i < ROUND_STEPS)
                steps[step_count++] = step;
        }
    }
    return FB_OK;
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Leaves them sorted. */
static double median(double *values, int32_t count)
{
    qsort(values, count, sizeof *values, ascending);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

/* The median time of the round's nearest steps without a move, or 0 if there are none. Compressors
 * work at every other position, so only steps an even distance away are alike. */
static double usual_ms(int32_t index)
{
    double found[NEIGHBOURS + 1];
    int32_t count = 0;

    for (int32_t distance = 2; distance < ROUND_STEPS && count < NEIGHBOURS; distance += 2)
        for (int32_t i = index - distance; i <= index + distance; i += 2 * distance)
            if (i >= 0 && i < step_count && steps[i].round == steps[index].round && !steps[i].moved)
                found[count++] = steps[i].ms;
    return count ? median(found, count) : 0;
}

static void print_slowdowns(bool moved)
{
    static double percents[MOST_STEPS];
    int32_t count = 0;

    for (int32_t i = 0; i < step_count; i++)
        if (steps[i].moved == moved && usual_ms(i) > 0)
            percents[count++] = 100 * (steps[i].ms / usual_ms(i) - 1);
    printf("%d steps %s a move", count, moved ? "with" : "without");
    if (count > 0) {
        double middle = median(percents, count);

        printf(", against their neighbours without: median %+.1f%%, worst %+.1f%%", middle,
               percents[count - 1]);
    }
    putchar('\n');
}

static void print_results(fb_engine *engine)
{
    printf("%d ranks share %s, with %d rows each and dummy weights. Steps in ms, * with a move:\n",
           RANKS, fb_engine_info(engine)->plan.device, ROWS);
    for (int32_t i = 0; i < step_count; i++)
        printf("%.2f%s%c", steps[i].ms, steps[i].moved ? "*" : "",
               i % 12 == 11 || i + 1 == step_count ? '\n' : ' ');
    print_slowdowns(true);
    print_slowdowns(false);
}

int main(int argc, char **argv)
{
    double seconds = argc == 3 ? strtod(argv[2], NULL) : 0;
    fb_error err = {"usage: time_moves MODEL SECONDS"};
    fb_options options = {.model = argv[1],
                          .dummy_weights = true,
                          .max_model_len = ROUND_STEPS + 1,
                          .max_num_seqs = ROWS,
                          .max_num_batched_tokens = ROWS,
                          .cache_bytes = (uint64_t)3 << 30,
                          .no_speculation = true,
                          .no_prefix_caching = true,
                          .data_parallel_size = RANKS,
                          .share_gpu = true};
    fb_engine *engine = NULL;
    fb_status status = seconds > 0 ? fb_engine_open(&options, &engine, &err) : FB_INVALID;

    if (status == FB_OK)
        status = time_rounds(engine, seconds, &err);
    if (status == FB_OK)
        print_results(engine);
    else
        fprintf(stderr, "%s\n", err.message);
    fb_engine_close(engine);
    return status != FB_OK;
}

/* Agents on eight ranks: the engine's own schedulers and caches, with no model and a made-up clock.
 *
 * An agent starts from one of a few system prompts and its own task. Each turn it answers, waits
 * for a tool, and sends the whole conversation again with the tool's result. All ranks step
 * together, for as long as the one with the most rows takes. The caches are too small to keep
 * everything.
 */
#include <math.h>
#include <stdlib.h>

#include "backend/dummy.h"
#include "base/numbers.h"
#include "check.h"
#include "cluster/balancer.h"
#include "engine/scheduler.h"

enum { RANKS = 8, PAGES = 4096, WINDOWS = 256, SEQUENCES = 32, ROWS = 8192 };
enum { AGENTS = 96, REQUESTS = 3000, SYSTEM_PROMPTS = 3, SYSTEM_TOKENS = 6000, CONTEXT = 1 << 16 };

#define STEP_SECONDS 0.015
#define ROW_SECONDS 16e-6

typedef enum { BALANCER, ROUND_ROBIN, ONE_CACHE } policy;

typedef struct {
    fb_sequence sequence; /* First, so that the scheduler's pointer to it is one to the agent. */
    int32_t *tokens, length, turns_left, answer_end;
    uint64_t draws;
    double due; /* When its next request comes, or when the running one came. */
    bool running, answering;
} agent;

typedef struct {
    fb_tiers tiers;
    fb_scheduler scheduler;
} rank;

static struct simulation {
    policy policy;
    agent agents[AGENTS];
    rank ranks[RANKS];
    int32_t rank_count, sent, answered;
    fb_balancer *balancer;
    double now, prompt_tokens, cached_tokens, waits[REQUESTS];
} sim;

/* Each agent has its own draws, so that it does the same under every policy. */
static double uniform(agent *self)
{
    return ((double)(fb_dummy_hash(self - sim.agents, self->draws++) >> 11) + 0.5) / 0x1p53;
}

static int32_t between(agent *self, double least, double most)
{
    return (int32_t)(least * pow(most / least, uniform(self)));
}

static void write_tokens(agent *self, int32_t count)
{
    for (int32_t end = FB_MIN(self->length + count, CONTEXT - 1024); self->length < end;)
        self->tokens[self->length++] = (int32_t)(uniform(self) * 1e5);
}

static void next_turn(agent *self)
{
    if (self->turns_left-- == 0) {
        int32_t system = (int32_t)(uniform(self) * SYSTEM_PROMPTS);

        for (self->length = 0; self->length < SYSTEM_TOKENS; self->length++)
            self->tokens[self->length] = system;
        write_tokens(self, between(self, 500, 16000));
        self->turns_left = between(self, 4, 24);
    }
    write_tokens(self, between(self, 100, 6000));
    self->due = sim.now + between(self, 200, 10000) / 1e3;
}

static void send_request(agent *self)
{
    fb_sequence *sequence = &self->sequence;
    int32_t chosen = sim.sent++ % sim.rank_count;

    self->answer_end = self->length + between(self, 30, 500);
    assert_true(fb_sequence_init(sequence, self->tokens, self->length, self->answer_end));
    fb_sequence_name_pages(sequence);
    if (sim.policy == BALANCER)
        chosen = fb_balancer_place(
            sim.balancer, &(fb_demand){sequence->names, sequence->name_count, self->length, 1});
    fb_scheduler_add(&sim.ranks[chosen].scheduler, sequence);
    self->running = true;
    self->answering = false;
}

/* Returns whether the answer is complete. */
static bool add_token(agent *self)
{
    fb_sequence *sequence = &self->sequence;

    if (!self->answering) {
        sim.waits[sim.answered++] = sim.now - self->due;
        sim.prompt_tokens += self->length;
        sim.cached_tokens += sequence->reused;
    }
    self->answering = true;
    write_tokens(self, 1);
    sequence->tokens[sequence->length++] = self->tokens[self->length - 1];
    return sequence->length == self->answer_end;
}

static void end_step(rank *self)
{
    fb_scheduler *scheduler = &self->scheduler;
    fb_rank_load load = {0};
    const fb_sequence *other;

    for (int32_t i = 0; i < scheduler->span_count; i++) {
        const fb_span *span = &scheduler->spans[i];
        agent *member = (agent *)scheduler->members[i];
        bool finished = span->logit_count > 0 && add_token(member);

        load.prompt_rows += span->count - span->logit_count;
        fb_scheduler_advance(scheduler, &member->sequence, span->first + span->count);
        if (!finished)
            continue;
        load.finished++;
        fb_scheduler_remove(scheduler, &member->sequence);
        fb_sequence_destroy(&member->sequence);
        member->running = false;
        next_turn(member);
    }
    load.has_prompts = scheduler->waiting_count > 0;
    TAILQ_FOREACH (other, &scheduler->running, link)
        load.has_prompts |= !fb_sequence_is_decoding(other);
    load.free_pages = fb_pool_available(&self->tiers.device[FB_PAGES]);
    fb_balancer_report(sim.balancer, (int32_t)(self - sim.ranks), &load);
}

/* The release's: 40 layers, of which the 21st is the last to write pages. */
static int32_t replay_from(const void *model, int32_t cached, int32_t exact_from)
{
    (void)model;
    return FB_MAX(FB_MIN(cached - 127 * 20, exact_from - 127 * 40), 0);
}

static bool copied(void *context, uint64_t ticket, bool wait)
{
    (void)context, (void)ticket, (void)wait;
    return true;
}

static void open_rank(rank *self, int32_t size)
{
    fb_tiers_spec spec = {.device = {{.count = size * PAGES}, {.count = size * WINDOWS}},
                          .io.copied = copied};
    fb_model_limits limits = {.rows = size * ROWS, .spans = size * SEQUENCES};

    limits.logit_rows = limits.spans;
    assert_true(fb_tiers_init(&self->tiers, &spec));
    assert_true(fb_scheduler_init(&self->scheduler,
                                  &(fb_prefix_cache){&self->tiers, true, true, replay_from, NULL},
                                  &limits));
}

static bool step(void)
{
    int32_t most_rows = 0;
    bool running = false;

    for (agent *each = sim.agents; each < sim.agents + AGENTS; each++) {
        if (!each->running && each->due <= sim.now && sim.sent < REQUESTS)
            send_request(each);
        running |= each->running;
    }
    fb_balancer_start_step(sim.balancer);
    for (rank *each = sim.ranks; each < sim.ranks + sim.rank_count; each++) {
        fb_scheduler_plan(&each->scheduler);
        most_rows = FB_MAX(most_rows, each->scheduler.rows);
    }
    sim.now += STEP_SECONDS + ROW_SECONDS * most_rows * sim.rank_count / RANKS;
    for (rank *each = sim.ranks; each < sim.ranks + sim.rank_count; each++)
        end_step(each);
    return running || sim.sent < REQUESTS;
}

static int compare_waits(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

typedef struct {
    double hit_rate, slow_first_token;
} outcome;

static outcome simulate(policy chosen, const char *name)
{
    sim = (struct simulation){.policy = chosen, .rank_count = chosen == ONE_CACHE ? 1 : RANKS};
    sim.balancer = fb_balancer_create(&(fb_balancer_spec){RANKS, SEQUENCES, PAGES});
    for (int32_t i = 0; i < sim.rank_count; i++)
        open_rank(&sim.ranks[i], RANKS / sim.rank_count);
    for (agent *each = sim.agents; each < sim.agents + AGENTS; each++) {
        each->tokens = calloc(CONTEXT, sizeof *each->tokens);
        next_turn(each);
        each->due += 20 * uniform(each);
    }
    while (step())
        continue;
    for (int32_t i = 0; i < AGENTS; i++)
        free(sim.agents[i].tokens);
    for (int32_t i = 0; i < sim.rank_count; i++) {
        fb_scheduler_destroy(&sim.ranks[i].scheduler);
        fb_tiers_destroy(&sim.ranks[i].tiers);
    }
    fb_balancer_free(sim.balancer);
    qsort(sim.waits, REQUESTS, sizeof *sim.waits, compare_waits);

    outcome result = {sim.cached_tokens / sim.prompt_tokens, sim.waits[REQUESTS * 99 / 100]};

    print_message("%-12s hit rate %.1f%%; first token: median %.2f s, 99th percentile %.2f s; all "
                  "done in %.0f s\n",
                  name, 100 * result.hit_rate, sim.waits[REQUESTS / 2], result.slow_first_token,
                  sim.now);
    return result;
}

static void agents_hit_as_in_one_cache_and_wait_less_than_in_turn(void **state)
{
    outcome one = simulate(ONE_CACHE, "One cache"), in_turn = simulate(ROUND_ROBIN, "Round robin");
    outcome ours = simulate(BALANCER, "Balancer");

    (void)state;
    assert_true(ours.hit_rate >= one.hit_rate - 0.02);
    assert_true(ours.slow_first_token < in_turn.slow_first_token);
}

static void a_batch_with_one_prefix_still_reaches_every_rank(void **state)
{
    enum { PREFIX_PAGES = 16, BATCH = RANKS * SEQUENCES * 3 / 4 };
    fb_balancer *balancer = fb_balancer_create(&(fb_balancer_spec){RANKS, SEQUENCES, PAGES});
    int32_t taken[RANKS] = {0};
    fb_digest names[PREFIX_PAGES];

    (void)state;
    for (int32_t page = 0; page < PREFIX_PAGES; page++)
        names[page] = fb_sha256_of(&page, sizeof page);
    for (int32_t i = 0; i < BATCH; i++)
        taken[fb_balancer_place(
            balancer, &(fb_demand){names, PREFIX_PAGES, PREFIX_PAGES * FB_PAGE_TOKENS + 50, 1})]++;
    for (int32_t i = 0; i < RANKS; i++)
        assert_in_range(taken[i], BATCH / RANKS - 2, BATCH / RANKS + 2);
    fb_balancer_free(balancer);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(agents_hit_as_in_one_cache_and_wait_less_than_in_turn),
        cmocka_unit_test(a_batch_with_one_prefix_still_reaches_every_rank),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

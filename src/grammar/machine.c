#include "grammar/machine.h"

#include <stdlib.h>

#include "base/error.h"

struct fb_draft_edge {
    uint32_t from, to;
    uint8_t low, high;
    bool is_link;
};

void fb_builder_start(fb_builder *b, fb_compiler *c)
{
    *b = (fb_builder){.c = c};
    fb_add_node(b); /* FB_RETURN */
    fb_add_node(b); /* FB_NOWHERE */
}

uint32_t fb_add_node(fb_builder *b)
{
    FB_PUSH(b->c, b->nodes, (fb_node){0});
    return (uint32_t)b->nodes.count - 1;
}

void fb_add_link(fb_builder *b, uint32_t from, uint32_t to)
{
    FB_PUSH(b->c, b->edges, (struct fb_draft_edge){from, to, .is_link = true});
}

void fb_add_edge(fb_builder *b, uint32_t from, uint8_t low, uint8_t high, uint32_t to)
{
    FB_PUSH(b->c, b->edges, (struct fb_draft_edge){from, to, low, high, false});
}

static uint32_t emit_range(fb_builder *b, uint8_t low, uint8_t high, uint32_t next)
{
    uint32_t node = fb_add_node(b);

    fb_add_edge(b, node, low, high, next);
    return node;
}

static bool takes_any_from(const fb_digit_run *run, int position)
{
    while (position < run->length && run->low[position] == 0x80 && run->high[position] == 0xBF)
        position++;
    return position == run->length;
}

/* Adds sorted runs that agree before `position`, sharing their paths as far as they go on agreeing.
 * tails[n] takes any n continuation bytes. */
static void add_runs(fb_builder *b, uint32_t from, const fb_digit_run *run, const fb_digit_run *end,
                     int position, uint32_t tails[4])
{
    for (const fb_digit_run *next = run; run < end; run = next) {
        int left = run->length - 1 - position;
        uint32_t node;

        while (next < end && next->low[position] == run->low[position])
            next++;
        if (takes_any_from(run, position + 1)) {
            for (int n = 1; n <= left; n++)
                tails[n] = tails[n] ? tails[n] : emit_range(b, 0x80, 0xBF, tails[n - 1]);
            node = tails[left];
        } else {
            node = fb_add_node(b);
            add_runs(b, node, run, next, position + 1, tails);
        }
        fb_add_edge(b, from, run->low[position], run->high[position], node);
    }
}

void fb_add_chars(fb_builder *b, uint32_t from, fb_charset set, uint32_t to)
{
    fb_digit_runs runs = fb_charset_utf8(b->c, set);

    if (runs.count)
        add_runs(b, from, runs.items, runs.items + runs.count, 0, (uint32_t[4]){to});
}

uint32_t fb_emit_op(fb_builder *b, fb_op op, uint32_t a, uint32_t high, uint32_t next)
{
    uint32_t node = fb_add_node(b);

    b->nodes.items[node] = (fb_node){.op = op, .a = a, .b = high};
    fb_add_link(b, node, next);
    return node;
}

uint32_t fb_emit_either(fb_builder *b, uint32_t first, uint32_t second)
{
    uint32_t node = fb_add_node(b);

    fb_add_link(b, node, first);
    fb_add_link(b, node, second);
    return node;
}

uint32_t fb_emit_bytes(fb_builder *b, fb_text bytes, uint32_t next)
{
    for (size_t i = bytes.length; i-- > 0;)
        next = emit_range(b, (uint8_t)bytes.data[i], (uint8_t)bytes.data[i], next);
    return next;
}

uint32_t fb_emit_call(fb_builder *b, uint32_t rule, uint32_t next)
{
    /* The jump turns right recursion into a loop, whose states repeat and so reuse their masks. */
    if (next == FB_RETURN)
        return rule;
    return rule == FB_RETURN ? next : fb_emit_op(b, FB_OP_CALL, rule, 0, next);
}

uint32_t fb_emit_loop(fb_builder *b, uint32_t body, uint32_t again, uint32_t min, uint32_t max)
{
    uint32_t repeat = fb_emit_op(b, FB_OP_COUNT, max == FB_UNBOUNDED ? min : max, 0, body);

    if (min > max)
        return FB_NOWHERE;
    if (max > 0)
        fb_add_link(b, again, fb_emit_op(b, FB_OP_WITHIN, 0, max - 1, repeat));
    fb_add_link(b, again, fb_emit_op(b, FB_OP_WITHIN, min, FB_UNBOUNDED, FB_RETURN));
    return min > 0 ? fb_emit_op(b, FB_OP_NEED, body, 0, again) : again;
}

static bool needs_other_node(const fb_node *node)
{
    return node->op == FB_OP_CALL || node->op == FB_OP_NEED;
}

/* Works back from FB_RETURN. */
const bool *fb_builder_live_nodes(const fb_builder *b)
{
    size_t count = b->nodes.count, edge_count = b->edges.count, queued = 0;
    /* Each node lists who waits for it: edges, and after them nodes. Entries count from one. */
    uint32_t *first = FB_NEW(b->c, uint32_t, count);
    uint32_t *next = FB_NEW(b->c, uint32_t, edge_count + count);
    uint32_t *queue = FB_NEW(b->c, uint32_t, count);
    bool *live = FB_NEW(b->c, bool, count), *leads_on = FB_NEW(b->c, bool, count);

    for (size_t i = 0; i < edge_count + count; i++) {
        uint32_t awaited;

        if (i >= edge_count && !needs_other_node(&b->nodes.items[i - edge_count]))
            continue;
        awaited = i < edge_count ? b->edges.items[i].to : b->nodes.items[i - edge_count].a;
        next[i] = first[awaited];
        first[awaited] = (uint32_t)i + 1;
    }
    live[FB_RETURN] = true;
    queue[queued++] = FB_RETURN;
    for (size_t done = 0; done < queued; done++) {
        for (uint32_t entry = first[queue[done]]; entry; entry = next[entry - 1]) {
            bool by_edge = entry <= edge_count;
            uint32_t id = by_edge ? b->edges.items[entry - 1].from : entry - 1 - edge_count;
            const fb_node *node = &b->nodes.items[id];

            leads_on[id] |= by_edge;
            if (!live[id] && leads_on[id] && (!needs_other_node(node) || live[node->a])) {
                live[id] = true;
                queue[queued++] = id;
            }
        }
    }
    return live;
}

void fb_builder_finish(fb_builder *b, fb_machine *machine)
{
    const bool *live = fb_builder_live_nodes(b);
    fb_node *drafts = b->nodes.items; /* Their edge fields serve as counts, then as cursors. */
    uint32_t total = 0;

    machine->nodes = malloc((b->nodes.count + 1) * sizeof *machine->nodes);
    machine->edges = malloc((b->edges.count + 1) * sizeof *machine->edges);
    if (!machine->nodes || !machine->edges)
        fb_unwind(b->c, fb_fail(&b->c->error, FB_NO_MEMORY, "no memory for the grammar"));

    for (size_t i = 0; i < b->edges.count; i++) {
        const struct fb_draft_edge *edge = &b->edges.items[i];

        if (live[edge->from] && live[edge->to])
            ++*(edge->is_link ? &drafts[edge->from].first_link : &drafts[edge->from].first_edge);
    }
    for (size_t i = 0; i < b->nodes.count; i++) {
        uint32_t edges = drafts[i].first_edge, links = drafts[i].first_link;

        drafts[i].first_edge = total;
        drafts[i].first_link = total + edges;
        total += edges + links;
        machine->nodes[i] = drafts[i];
    }
    for (size_t i = 0; i < b->edges.count; i++) {
        const struct fb_draft_edge *edge = &b->edges.items[i];
        fb_node *from = &drafts[edge->from];

        if (live[edge->from] && live[edge->to])
            machine->edges[edge->is_link ? from->first_link++ : from->first_edge++] =
                (fb_edge){edge->to, edge->low, edge->high};
    }
    machine->nodes[b->nodes.count] = (fb_node){.first_edge = total};
    machine->node_count = (uint32_t)b->nodes.count;
    machine->edge_count = total;
}

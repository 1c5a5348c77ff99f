/* The form that every constraint compiles to: automata over bytes that may call one another.
 *
 * A rule is a node from which paths lead to FB_RETURN. Each activation of a rule has one register,
 * zero at first, which counts repetitions or notes which keys were used. So a bound of 50,000 costs
 * no more nodes than a bound of 5.
 *
 * A finished machine has no dead ends: whatever bytes it has taken can be completed. Nodes from
 * which no path returns are cut off here; builders must see to it that tests of the register never
 * strand a path.
 */
#pragma once

#include "grammar/charset.h"

enum {
    FB_RETURN = 0,  /* The node that ends every rule. */
    FB_NOWHERE = 1, /* A node with no way out. */
};

/* Text is always UTF-8, which leaves this byte free to stand for the ｜DSML｜ token. */
#define FB_DSML_BYTE "\xFF"

/* What a node does before its edges are followed. */
typedef enum {
    FB_OP_PASS,
    FB_OP_CALL,   /* Matches the rule at node a. */
    FB_OP_NEED,   /* Passes, but is cut off with node a. */
    FB_OP_WITHIN, /* Passes if a <= register <= b. */
    FB_OP_COUNT,  /* Adds one to the register, up to a. */
    FB_OP_CLAIM,  /* Passes if the bits of a are clear in the register, and sets them. */
    FB_OP_SETTLE, /* Passes if the bits of a are set, and clears the register. */
    FB_OP_OPEN,   /* Promises that any plain text of up to a - register characters may follow. */
} fb_op;

/* Plain characters are those that JSON strings hold without an escape. */
static inline bool fb_is_plain(uint32_t character)
{
    return character >= ' ' && character != '"' && character != '\\';
}

typedef struct {
    uint32_t target;
    uint8_t low, high;
} fb_edge;

typedef struct {
    fb_op op;
    uint32_t a, b;
    /* Edges [first_edge, first_link) take a byte. Those up to the next node's take none. */
    uint32_t first_edge, first_link;
} fb_node;

typedef struct {
    fb_node *nodes; /* [node_count + 1] */
    fb_edge *edges;
    uint32_t node_count, edge_count;
} fb_machine;

/* Paths are built from their end: most functions take the node to go on to, and return the node
 * to enter by. */
typedef struct {
    fb_compiler *c;
    FB_LIST(fb_node) nodes;
    FB_LIST(struct fb_draft_edge) edges;
    fb_memo charset_rules[2]; /* By fb_spelling. */
} fb_builder;

void fb_builder_start(fb_builder *b, fb_compiler *c);

uint32_t fb_add_node(fb_builder *b); /* With no edges yet. */
void fb_add_link(fb_builder *b, uint32_t from, uint32_t to);
void fb_add_edge(fb_builder *b, uint32_t from, uint8_t low, uint8_t high, uint32_t to);

/* Adds paths for the UTF-8 of each character in the sorted set. */
void fb_add_chars(fb_builder *b, uint32_t from, fb_charset set, uint32_t to);

uint32_t fb_emit_op(fb_builder *b, fb_op op, uint32_t a, uint32_t high, uint32_t next);
uint32_t fb_emit_either(fb_builder *b, uint32_t first, uint32_t second);
uint32_t fb_emit_bytes(fb_builder *b, fb_text bytes, uint32_t next);

/* A call that ends a rule becomes a jump, so the register must be zero there. */
uint32_t fb_emit_call(fb_builder *b, uint32_t rule, uint32_t next);

/* Returns a rule that takes the path from `body` to `again` between min and max times.
 * `again` is a node with no edges yet. */
uint32_t fb_emit_loop(fb_builder *b, uint32_t body, uint32_t again, uint32_t min, uint32_t max);

/* For each node so far, whether some path from it returns. */
const bool *fb_builder_live_nodes(const fb_builder *b);

/* Fills *machine, whose arrays the caller must free even after a refusal. */
void fb_builder_finish(fb_builder *b, fb_machine *machine);

static inline bool fb_machine_reaches_end(const fb_machine *machine, uint32_t node)
{
    return node == FB_RETURN ||
           machine->nodes[node].first_edge < machine->nodes[node + 1].first_edge;
}

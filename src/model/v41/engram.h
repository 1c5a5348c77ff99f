/* Engram's tables. They are far larger than a GPU, so they stay in host memory or on disk, and the
 * host gathers the few rows that a step reads. */
#pragma once

#include "model/loader.h"
#include "model/step.h"
#include "model/v41/engram_hash.h"

/* What all tables share. */
typedef struct {
    int32_t head_dim, pad_token, class_count;
    int32_t *classes; /* [vocabulary] */
    fb_gang *gang;
    const fb_checkpoint *checkpoint;
    fb_readers *readers; /* NULL if the tables are in memory. */
} fb_engram_lookup;

/* A step's rows of one table: each history's side by side, as fb_unpack_op reads them. */
typedef struct {
    const fb_history *histories;
    int32_t count;
    uint8_t *values, *scales;
} fb_engram_rows;

typedef struct {
    fb_engram_hash hash;
    const fb_engram_lookup *lookup;
    const uint8_t *values, *scales; /* E4M3 [rows, head_dim] and E8M0 [rows, head_dim / 32] */
    void *dummy;                    /* Owns both, if they are not the checkpoint's. */
    size_t size_bytes;
    fb_engram_rows wanted;
    fb_reading reading;
} fb_engram_table;

/* The tokenizer's classes, or seeded ones for dummy weights. The caller frees `classes`. */
void fb_engram_load_classes(fb_engram_lookup *lookup, int32_t vocab_size, fb_loader *loader);

/* Maps "embed" under the loader's prefix. */
void fb_engram_load_table(fb_engram_table *table, const fb_engram_lookup *lookup,
                          fb_loader *loader);
void fb_engram_release_table(fb_engram_table *table);

/* Call it as early as the tokens are known: rows on disk are read from then on. */
void fb_engram_want(fb_engram_table *table, fb_engram_rows rows);

/* Returns when they are there, or the readers have failed. */
void fb_engram_gather(fb_engram_table *table);

/* Numbered entries whose every byte follows from the number, and checks that suit any medium. */
#pragma once

#include <stdbool.h>

#include "scratch.h"
#include "store/store.h"

#define PAGE_BYTES 60000
#define SNAPSHOT_BYTES 3000000

fb_store *open_store(const char *location, uint64_t capacity_bytes);

fb_digest key_of(int number);
bool put_entry(fb_store *store, int number, size_t size_bytes);

/* Puts first .. first + count - 1, and flushes. */
void put_range(fb_store *store, int first, int count, size_t size_bytes);

/* Reads a range at once and returns its hits. Fails the test if one of them has a wrong byte. */
int count_hits(fb_store *store, int first, int count, size_t size_bytes);

/* The same, but only asks whether the entries are there. */
int count_present(fb_store *store, int first, int count, size_t size_bytes);

/* Uses the numbers below 200, which must be new to the store. */
void check_round_trip(const char *location);
void check_concurrent_callers(const char *location);

/* Times the store on the pages of a 128k-token prompt: time_store FOLDER|ADDRESS */
#include "base/system.h"
#include "entries.h"

#define PAGES 2000
#define ROUNDS 9

static int by_value(const void *left, const void *right)
{
    return (*(const double *)left > *(const double *)right) -
           (*(const double *)left < *(const double *)right);
}

int main(int argc, char **argv)
{
    static char values[PAGES][PAGE_BYTES];
    static fb_store_item items[PAGES];
    double start, seconds[ROUNDS];
    fb_store *store;

    if (argc != 2)
        return 2;
    store = open_store(argv[1], 0);
    start = fb_system_seconds();
    put_range(store, 0, PAGES, PAGE_BYTES);
    printf("wrote %d MB in %.0f ms\n", PAGES * PAGE_BYTES / 1000000,
           1e3 * (fb_system_seconds() - start));
    for (int i = 0; i < PAGES; i++)
        items[i] = (fb_store_item){.key = key_of(i), .size_bytes = PAGE_BYTES, .buffer = values[i]};
    for (int round = 0; round < ROUNDS; round++) {
        start = fb_system_seconds();
        fb_store_read_free(fb_store_get(store, items, PAGES));
        seconds[round] = fb_system_seconds() - start;
    }
    assert_int_equal(fb_store_get_stats(store).hits, ROUNDS * PAGES);
    qsort(seconds, ROUNDS, sizeof *seconds, by_value);
    printf("read it in %.0f ms (median of %d)\n", 1e3 * seconds[ROUNDS / 2], ROUNDS);
    fb_store_close(store);
    return 0;
}

/* Against a real server, which each test starts. */
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/numbers.h"
#include "entries.h"
#include "server.h"

#define POLL_US 10000
#define MAX_POLLS 2000

static void wait_until_back(fb_store *store)
{
    for (int i = 0; fb_store_get_stats(store).away; i++) {
        assert_true(i < MAX_POLLS);
        usleep(POLL_US);
    }
}

static void entries_come_back(void **state)
{
    check_round_trip(*state);
}

static void threads_share_a_store(void **state)
{
    check_concurrent_callers(*state);
}

static void the_address_names_a_user_and_a_database(void **state)
{
    fb_store *first = open_store(*state, 0), *second;
    fb_path address;

    command("ACL SETUSER worker on >word ~finback:* +@all");
    assert_ok(fb_path_format(&address, &err, "valkey://worker:word@127.0.0.1:%d/3", server.port));
    second = open_store(address.text, 0);
    put_range(second, 0, 2, PAGE_BYTES);
    assert_int_equal(count_hits(second, 0, 2, PAGE_BYTES), 2);
    assert_int_equal(count_hits(first, 0, 2, PAGE_BYTES), 0);
    fb_store_close(first);
    fb_store_close(second);
}

static void a_bad_address_is_explained_without_its_password(void **state)
{
    static const char *const CASES[][3] = {
        {"redis://:secret@", "", "WRONGPASS"},     {"redis://", "", "NOAUTH"},
        {"rediss://:secret@", "", "at rediss://"}, {"redis://:secret@", "/zero", "malformed"},
        {"redis://:secret@", "99", "malformed"},   {"redis://:secret@", "?db=1", "malformed"},
    };
    fb_path address;
    fb_store *store;
    fb_error error;

    (void)state;
    for (size_t i = 0; i < FB_COUNT(CASES); i++) {
        fb_path_format(&address, NULL, "%s127.0.0.1:%d%s", CASES[i][0], server.port, CASES[i][1]);
        assert_true(fb_store_open(&(fb_store_options){.location = address.text}, &store, &error) !=
                    FB_OK);
        assert_non_null(strstr(error.message, CASES[i][2]));
        assert_null(strstr(error.message, "secret"));
    }
}

static void a_damaged_entry_misses_and_is_replaced(void **state)
{
    fb_digest keys[] = {key_of(0), key_of(1), key_of(2)};
    fb_store *store = open_store(*state, 0);

    put_range(store, 0, 4, PAGE_BYTES);
    command("BITFIELD finback:%s INCRBY u8 80000 1", fb_digest_to_hex(&keys[0]).text);
    command("SET finback:%s short", fb_digest_to_hex(&keys[1]).text);
    command("DEL finback:%s", fb_digest_to_hex(&keys[2]).text);
    command("LPUSH finback:%s list", fb_digest_to_hex(&keys[2]).text);
    assert_int_equal(count_hits(store, 0, 4, PAGE_BYTES), 1);
    assert_int_equal(count_present(store, 0, 4, PAGE_BYTES), 1);
    put_range(store, 0, 4, PAGE_BYTES);
    assert_int_equal(count_hits(store, 0, 4, PAGE_BYTES), 4);
    fb_store_close(store);
}

static void a_full_server_still_serves_reads(void **state)
{
    fb_store *store = open_store(*state, 0);

    put_range(store, 0, 4, PAGE_BYTES);
    command("CONFIG SET maxmemory 1");
    put_range(store, 4, 4, PAGE_BYTES);
    assert_int_equal(fb_store_get_stats(store).dropped, 4);
    assert_non_null(strstr(fb_store_get_stats(store).last_fault.message, "OOM"));
    assert_int_equal(count_hits(store, 0, 8, PAGE_BYTES), 4);
    fb_store_close(store);
}

static void closed_connections_cost_no_miss(void **state)
{
    fb_store *store = open_store(*state, 0);

    put_range(store, 0, 100, PAGE_BYTES);
    assert_int_equal(count_hits(store, 0, 100, PAGE_BYTES), 100);
    command("CLIENT KILL TYPE normal");
    put_range(store, 100, 1, PAGE_BYTES);
    assert_int_equal(count_hits(store, 0, 101, PAGE_BYTES), 101);
    fb_store_close(store);
}

static void the_server_goes_away_and_comes_back(void **state)
{
    fb_store *store = open_store(*state, 0), *second;

    put_range(store, 0, 20, PAGE_BYTES);
    for (int i = 100; i < 120; i++)
        put_entry(store, i, SNAPSHOT_BYTES);
    kill_server();
    fb_store_flush(store);
    assert_int_equal(count_hits(store, 0, 20, PAGE_BYTES), 0);
    assert_false(put_entry(store, 20, PAGE_BYTES));
    assert_fails(fb_store_open(&(fb_store_options){.location = *state}, &second, &err), FB_IO,
                 "Connection refused");

    start_server();
    wait_until_back(store);
    put_range(store, 10, 20, PAGE_BYTES);
    assert_int_equal(count_hits(store, 0, 30, PAGE_BYTES), 20);
    fb_store_close(store);
}

/* The replies that come late must not be taken for those of later commands. */
static void the_server_hangs_and_recovers(void **state)
{
    fb_store *store = open_store(*state, 0);

    put_range(store, 0, 200, PAGE_BYTES);
    assert_int_equal(count_hits(store, 0, 200, PAGE_BYTES), 200);
    kill(server.pid, SIGSTOP);
    waitpid(server.pid, NULL, WUNTRACED);
    assert_int_equal(count_hits(store, 0, 200, PAGE_BYTES), 0);
    assert_true(fb_store_get_stats(store).away);
    kill(server.pid, SIGCONT);
    wait_until_back(store);
    assert_int_equal(count_hits(store, 100, 100, PAGE_BYTES), 100);
    assert_int_equal(fb_store_get_stats(store).damaged, 0);
    fb_store_close(store);
}

#define server_test(test) cmocka_unit_test_setup_teardown(test, server_set_up, server_tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        server_test(entries_come_back),
        server_test(threads_share_a_store),
        server_test(the_address_names_a_user_and_a_database),
        server_test(a_bad_address_is_explained_without_its_password),
        server_test(a_damaged_entry_misses_and_is_replaced),
        server_test(a_full_server_still_serves_reads),
        server_test(closed_connections_cost_no_miss),
        server_test(the_server_goes_away_and_comes_back),
        server_test(the_server_hangs_and_recovers),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/file.h"
#include "base/numbers.h"
#include "entries.h"

#define HEADER_BYTES 64
#define PAGE_ON_DISK_BYTES 61440
#define LEDGER_BYTES 16

static struct {
    uint64_t bytes;
    mode_t modes;
} walked;

static int visit(const char *path, const struct stat *info, int kind)
{
    (void)path;
    walked.bytes += kind == FTW_F ? info->st_size : 0;
    walked.modes |= info->st_mode;
    return 0;
}

static uint64_t folder_bytes(const char *folder)
{
    walked.bytes = walked.modes = 0;
    assert_int_equal(ftw(folder, visit, 8), 0);
    return walked.bytes;
}

static fb_path entry_path(const char *folder, int number)
{
    fb_digest key = key_of(number);
    fb_path path;

    assert_ok(fb_path_format(&path, &err, "%s/%02x/%s", folder, key.bytes[0],
                             fb_digest_to_hex(&key).text));
    return path;
}

static void flip_byte(const char *path, off_t offset)
{
    int fd = open(path, O_RDWR);
    uint8_t byte;

    assert_int_equal(pread(fd, &byte, 1, offset), 1);
    byte ^= 0x10;
    assert_int_equal(pwrite(fd, &byte, 1, offset), 1);
    close(fd);
}

static void entries_come_back(void **state)
{
    check_round_trip(scratch_path(*state, "new/store/").text);
}

static void threads_share_a_store(void **state)
{
    check_concurrent_callers(*state);
}

static void the_format_is_the_documented_one(void **state)
{
    /* XXH3-128 of no bytes, from xxHash's own test vectors. */
    const char checksum[] = "\x99\xaa\x06\xd3\x01\x47\x98\xd8\x60\x01\xc3\x24\x46\x8d\x49\x7f";
    fb_store *store = open_store(*state, 0);
    fb_digest key = key_of(7);
    fb_buffer file = {0};

    put_range(store, 7, 1, 0);
    fb_store_close(store);
    assert_ok(fb_file_read(entry_path(*state, 7).text, HEADER_BYTES, &file, &err));
    assert_int_equal(file.length, HEADER_BYTES);
    assert_memory_equal(file.data, "FBKV\1\0\0\0\0\0\0\0\0\0\0\0", 16);
    assert_memory_equal(file.data + 16, &key, 32);
    assert_memory_equal(file.data + 48, checksum, 16);
    fb_buffer_free(&file);
}

static void only_the_owner_can_read_it(void **state)
{
    mode_t mask = umask(0);
    fb_store *store;

    chmod(*state, 0777);
    store = open_store(*state, 0);
    put_range(store, 0, 5, PAGE_BYTES);
    fb_store_close(store);
    umask(mask);
    assert_int_equal(folder_bytes(*state), 5 * (HEADER_BYTES + PAGE_BYTES) + LEDGER_BYTES);
    assert_int_equal(walked.modes & 077, 0);
}

static void a_place_in_other_use_is_refused(void **state)
{
    fb_path notes = scratch_path(*state, "notes.txt"), theirs = scratch_path(*state, "theirs");
    fb_store *store;

    scratch_write(*state, "notes.txt", "mine");
    assert_fails(fb_store_open(&(fb_store_options){.location = *state}, &store, &err), FB_INVALID,
                 "holds other files");
    assert_fails(fb_store_open(&(fb_store_options){.location = notes.text}, &store, &err),
                 FB_INVALID, "notes.txt: Not a directory");
    assert_fails(fb_store_open(&(fb_store_options){.location = ""}, &store, &err), FB_INVALID,
                 "is empty");
    assert_int_equal(folder_bytes(*state), strlen("mine"));
    if (mkdir(theirs.text, 0777) == 0 && chown(theirs.text, geteuid() + 1, -1) == 0)
        assert_fails(fb_store_open(&(fb_store_options){.location = theirs.text}, &store, &err),
                     FB_INVALID, "another user");
}

static void the_least_recently_used_go_first(void **state)
{
    fb_store *store = open_store(*state, 20 * PAGE_ON_DISK_BYTES);

    put_range(store, 0, 20, PAGE_BYTES);
    assert_int_equal(count_hits(store, 0, 2, PAGE_BYTES), 2);
    put_range(store, 2, 1, PAGE_BYTES); /* A second put is a use too. */
    put_range(store, 20, 4, PAGE_BYTES);
    assert_int_equal(count_present(store, 3, 4, PAGE_BYTES), 0);
    assert_int_equal(count_hits(store, 0, 24, PAGE_BYTES), 20);

    put_range(store, 99, 1, SNAPSHOT_BYTES); /* Too large, and evicts nothing. */
    assert_int_equal(fb_store_get_stats(store).dropped, 1);
    assert_int_equal(count_present(store, 0, 24, PAGE_BYTES), 20);
    fb_store_close(store);
}

static void a_damaged_entry_misses_and_is_replaced(void **state)
{
    const off_t offsets[] = {0, 4, 8, 16, 47, 48, 63, HEADER_BYTES, HEADER_BYTES + PAGE_BYTES - 1};
    fb_store *store = open_store(*state, 0);
    fb_path path = entry_path(*state, 0);

    for (size_t i = 0; i < FB_COUNT(offsets); i++) {
        put_range(store, 0, 2, PAGE_BYTES);
        assert_int_equal(count_hits(store, 0, 2, PAGE_BYTES), 2);
        flip_byte(path.text, offsets[i]);
        assert_int_equal(count_hits(store, 0, 2, PAGE_BYTES), 1);
    }
    assert_int_equal(fb_store_get_stats(store).damaged, FB_COUNT(offsets));

    assert_int_equal(rename(entry_path(*state, 1).text, path.text), 0); /* Sound, but another's. */
    assert_int_equal(count_hits(store, 0, 1, PAGE_BYTES), 0);
    put_range(store, 0, 1, PAGE_BYTES);
    assert_int_equal(truncate(path.text, PAGE_BYTES / 2), 0);
    assert_int_equal(count_hits(store, 0, 1, PAGE_BYTES), 0);
    put_range(store, 0, 1, PAGE_BYTES);
    assert_int_equal(count_hits(store, 0, 1, PAGE_BYTES), 1);
    fb_store_close(store);
}

static void it_outlives_a_damaged_ledger_and_deletion(void **state)
{
    fb_path folder = scratch_path(*state, "store");
    fb_store *store = open_store(folder.text, 10 * PAGE_ON_DISK_BYTES);

    put_range(store, 0, 10, PAGE_BYTES);
    scratch_write(folder.text, "finback-store", "0123456789abcdef");
    put_range(store, 10, 5, PAGE_BYTES);
    assert_int_equal(count_hits(store, 0, 15, PAGE_BYTES), 10);

    assert_int_equal(scratch_remove_tree(folder.text), 0);
    assert_int_equal(count_hits(store, 0, 15, PAGE_BYTES), 0);
    put_range(store, 0, 3, PAGE_BYTES);
    assert_int_equal(count_hits(store, 0, 3, PAGE_BYTES), 3);
    fb_store_close(store);
}

static void a_stalled_writer_drops_puts_and_holds_up_no_read(void **state)
{
    fb_store_options options = {.location = *state, .queue_bytes = 4 * PAGE_ON_DISK_BYTES};
    fb_store *store;
    int ledger;

    assert_ok(fb_store_open(&options, &store, &err));
    put_range(store, 0, 2, PAGE_BYTES);
    ledger = open(scratch_path(*state, "finback-store").text, O_RDONLY);
    assert_int_equal(flock(ledger, LOCK_EX), 0);
    for (int i = 0; i < 10; i++)
        assert_int_equal(put_entry(store, 2 + i, PAGE_BYTES), i < 4);
    assert_int_equal(count_hits(store, 0, 12, PAGE_BYTES), 2);
    assert_int_equal(fb_store_get_stats(store).written, 2);
    close(ledger);
    fb_store_flush(store);
    assert_int_equal(count_hits(store, 0, 12, PAGE_BYTES), 6);
    assert_int_equal(fb_store_get_stats(store).dropped, 6);
    fb_store_close(store);
}

static void a_cancelled_read_ends(void **state)
{
    enum { COUNT = 5000 };
    fb_store_item *items = calloc(COUNT, sizeof *items);
    fb_store *store = open_store(*state, 0);
    fb_store_read *read;
    int found = 0;

    put_range(store, 0, 1, PAGE_BYTES);
    for (int i = 0; i < COUNT; i++)
        items[i] = (fb_store_item){.key = key_of(0), .size_bytes = PAGE_BYTES};
    read = fb_store_get(store, items, COUNT);
    fb_store_read_cancel(read);
    fb_store_read_cancel(read);
    fb_store_read_free(read);
    while (found < COUNT && items[found].found)
        found++;
    for (int i = found; i < COUNT; i++) /* Items begin in order. */
        assert_false(items[i].found);
    free(items);
    assert_int_equal(count_hits(store, 0, 1, PAGE_BYTES), 1);
    fb_store_close(store);
}

static pid_t start_writer(const char *folder, uint64_t capacity_bytes, int first, int count,
                          size_t size_bytes)
{
    pid_t child = fork();
    fb_store *store;

    assert_true(child >= 0);
    if (child)
        return child;
    if (fb_store_open(&(fb_store_options){.location = folder, .capacity_bytes = capacity_bytes},
                      &store, NULL) != FB_OK)
        _exit(1);
    for (int i = 0; i < count; i++)
        put_entry(store, first + i, size_bytes);
    fb_store_flush(store);
    _exit(fb_store_get_stats(store).written != (uint64_t)count);
}

static void processes_share_one_capacity(void **state)
{
    const uint64_t capacity = 50 * PAGE_ON_DISK_BYTES;
    pid_t writers[3];
    fb_store *store;
    int status;

    for (int i = 0; i < 3; i++)
        writers[i] = start_writer(*state, capacity, 100 * i, 200, PAGE_BYTES);
    store = open_store(*state, capacity);
    for (int round = 0; round < 20; round++)
        count_hits(store, 0, 400, PAGE_BYTES);
    for (int i = 0; i < 3; i++) {
        assert_int_equal(waitpid(writers[i], &status, 0), writers[i]);
        assert_int_equal(status, 0);
    }
    assert_in_range(count_hits(store, 0, 400, PAGE_BYTES), 45, 50);
    assert_true(folder_bytes(*state) <= capacity);
    assert_int_equal(fb_store_get_stats(store).damaged, 0);
    fb_store_close(store);
}

/* Kills writers until three have died with an entry half written. */
static void a_killed_writer_leaves_only_whole_entries(void **state)
{
    const uint64_t capacity = 8 * SNAPSHOT_BYTES;
    fb_path draft = scratch_path(*state, "draft");
    int torn = 0, first = 0;
    fb_store *store;

    for (; torn < 3; first += 20) {
        pid_t writer = start_writer(*state, capacity, first, 20, SNAPSHOT_BYTES);
        fb_path first_entry = entry_path(*state, first);

        assert_true(first < 2000);
        for (int i = 0; i < 5000 && (access(first_entry.text, F_OK) || access(draft.text, F_OK));
             i++)
            usleep(100);
        kill(writer, SIGKILL);
        waitpid(writer, NULL, 0);
        torn += access(draft.text, F_OK) == 0;

        store = open_store(*state, capacity);
        assert_int_equal(count_present(store, first, 20, SNAPSHOT_BYTES),
                         count_hits(store, first, 20, SNAPSHOT_BYTES));
        assert_true(folder_bytes(*state) <= capacity + LEDGER_BYTES);
        put_range(store, first + 19, 1, SNAPSHOT_BYTES);
        assert_int_equal(count_hits(store, first + 19, 1, SNAPSHOT_BYTES), 1);
        assert_int_equal(fb_store_get_stats(store).damaged, 0);
        fb_store_close(store);
    }
}

static void a_failed_write_leaves_nothing(void **state)
{
    fb_store *store = open_store(*state, 0);
    struct rlimit before;

    getrlimit(RLIMIT_FSIZE, &before);
    setrlimit(RLIMIT_FSIZE, &(struct rlimit){PAGE_BYTES / 2, before.rlim_max});
    put_range(store, 0, 3, PAGE_BYTES);
    setrlimit(RLIMIT_FSIZE, &before);
    assert_int_equal(fb_store_get_stats(store).dropped, 3);
    assert_non_null(strstr(fb_store_get_stats(store).last_fault.message, "File too large"));
    assert_int_equal(folder_bytes(*state), LEDGER_BYTES);
    put_range(store, 0, 3, PAGE_BYTES);
    assert_int_equal(count_hits(store, 0, 3, PAGE_BYTES), 3);
    fb_store_close(store);
}

/* On a small file system that only this process sees. Mounting one takes privileges. */
static void a_full_disk_evicts(void **state)
{
    fb_store *store;

    if (unshare(CLONE_NEWNS) != 0 || mount("none", "/", NULL, MS_REC | MS_PRIVATE, NULL) != 0 ||
        mount("none", *state, "tmpfs", 0, "size=1m") != 0)
        skip();
    store = open_store(*state, 0);
    put_range(store, 0, 100, PAGE_BYTES);
    assert_int_equal(count_hits(store, 90, 10, PAGE_BYTES), 10);
    assert_int_equal(count_hits(store, 0, 80, PAGE_BYTES), 0);
    put_range(store, 200, 1, SNAPSHOT_BYTES);
    assert_int_equal(count_hits(store, 200, 1, SNAPSHOT_BYTES), 0);
    assert_non_null(strstr(fb_store_get_stats(store).last_fault.message, "No space left"));
    fb_store_close(store);
    assert_int_equal(umount(*state), 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(entries_come_back),
        scratch_test(threads_share_a_store),
        scratch_test(the_format_is_the_documented_one),
        scratch_test(only_the_owner_can_read_it),
        scratch_test(a_place_in_other_use_is_refused),
        scratch_test(the_least_recently_used_go_first),
        scratch_test(a_damaged_entry_misses_and_is_replaced),
        scratch_test(it_outlives_a_damaged_ledger_and_deletion),
        scratch_test(a_stalled_writer_drops_puts_and_holds_up_no_read),
        scratch_test(a_cancelled_read_ends),
        scratch_test(processes_share_one_capacity),
        scratch_test(a_killed_writer_leaves_only_whole_entries),
        scratch_test(a_failed_write_leaves_nothing),
        scratch_test(a_full_disk_evicts),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

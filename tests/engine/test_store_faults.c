/* Whatever happens to the store, every answer is still right. */
#include <fcntl.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "engine/harness.h"
#include "scratch.h"
#include "store/server.h"

enum { LENGTH = 390, WHOLE_PAGES = 384, POLL_US = 20000, MAX_POLLS = 500 };

#define PART_OF_SNAPSHOT 300000 /* In bytes, and more than a page. */

static fb_options options;
static fb_request request;
static const answer *cold;
static int32_t log_lines;

static void count_line(void *context, const char *line)
{
    (void)context;
    log_lines += strstr(line, "KV store") != NULL;
}

static void prepare(const char *store)
{
    options = plain_options();
    reopen(&options);
    request = request_for(random_tokens(LENGTH), LENGTH, 8);
    cold = complete(&request);
    options.no_speculation = options.no_prefix_caching = false;
    options.no_host_cache = false;
    options.host_cache_bytes = 16 << 20;
    options.kv_store = store;
    options.log = count_line;
    log_lines = 0;
}

/* With nothing cached but what the store has. Returns the tokens that were reused. */
static int32_t answer_rightly(void)
{
    const answer *result = complete(&request);

    assert_same(result, cold, 1);
    fb_rig_evict(engine, true);
    return result->end.cached_tokens;
}

static int flip_a_byte(const char *path, const struct stat *info, int kind, struct FTW *walk)
{
    static int32_t files;
    int fd = kind == FTW_F && info->st_size > 1000 && files++ % 2 ? open(path, O_RDWR) : -1;
    uint8_t byte = 0;

    (void)walk;
    if (fd < 0)
        return 0;
    assert_int_equal(pread(fd, &byte, 1, 999), 1);
    byte ^= 1;
    assert_int_equal(pwrite(fd, &byte, 1, 999), 1);
    return close(fd);
}

static void flipped_bytes_and_a_deleted_folder(void **state)
{
    (void)state;
    prepare(test_folder());
    reopen(&options);
    answer_rightly();
    assert_int_equal(nftw(options.kv_store, flip_a_byte, 16, FTW_PHYS), 0);
    assert_true(answer_rightly() < WHOLE_PAGES);
    assert_int_equal(scratch_remove_tree(options.kv_store), 0);
    assert_int_equal(answer_rightly(), 0);
}

/* A limit on a file's size lets pages through, and cuts snapshots short as a full disk would. */
static void a_disk_that_takes_no_more(void **state)
{
    struct rlimit usual;

    (void)state;
    prepare(test_folder());
    reopen(&options);
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &usual), 0);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){PART_OF_SNAPSHOT, usual.rlim_max}),
                     0);

    int32_t reused = answer_rightly() + answer_rightly();

    assert_int_equal(setrlimit(RLIMIT_FSIZE, &usual), 0);
    assert_int_equal(reused, 0);
    assert_int_equal(log_lines, 1);
    answer_rightly();
    assert_int_equal(answer_rightly(), WHOLE_PAGES);
}

static bool is_doomed;

/* Stands in for the C library's, so that a doomed process dies in the middle of a snapshot. */
ssize_t write(int fd, const void *buf, size_t n)
{
    bool dies = is_doomed && n > PART_OF_SNAPSHOT;
    ssize_t written = syscall(SYS_write, fd, buf, dies ? PART_OF_SNAPSHOT : n);

    if (dies)
        kill(getpid(), SIGKILL);
    return written;
}

static void a_writer_that_is_killed(void **state)
{
    int status;

    (void)state;
    prepare(test_folder());

    pid_t child = fork();

    if (child == 0) {
        is_doomed = true;
        reopen(&options);
        answer_rightly();
        _exit(0);
    }
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL);
    reopen(&options);
    assert_int_equal(answer_rightly(), 0);
    assert_true(fb_engine_stats(engine).store_tokens > 0);
    assert_int_equal(answer_rightly(), WHOLE_PAGES);
}

static void a_server_that_goes_away_and_comes_back(void **state)
{
    void *address;

    (void)state;
    assert_int_equal(server_set_up(&address), 0);
    prepare(address);
    reopen(&options);
    answer_rightly();
    assert_int_equal(answer_rightly(), WHOLE_PAGES);
    kill_server();
    assert_int_equal(answer_rightly(), 0);
    start_server();
    for (int polls = 0; answer_rightly() < WHOLE_PAGES; polls++) {
        assert_true(polls < MAX_POLLS);
        usleep(POLL_US);
    }
    kill_server();
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        on_tiny(flipped_bytes_and_a_deleted_folder),
        on_tiny(a_disk_that_takes_no_more),
        on_tiny(a_writer_that_is_killed),
        on_tiny(a_server_that_goes_away_and_comes_back),
    };

    return run_subject_tests(tests, argc, argv);
}

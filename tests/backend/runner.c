/* test_backend [--list] [--cpu] [--real] [--timeout=SECONDS] [PATTERN...]
 *
 * Runs the cases whose names match a shell pattern or start with it; all, if there is none.
 * --cpu leaves the GPU alone, and --real runs the real widths without one.
 *
 * A GPU's fault ruins its process, so cases run in a child, and after a fault, a crash or a hang
 * another child goes on from the next one.
 */
#include <fnmatch.h>
#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "backend/cpu/cpu.h"
#include "backend/harness.h"
#include "backend/workspace.h"
#include "base/system.h"

#define MAX_CASES 512
#define GPU_WORKSPACE_BYTES ((size_t)2 << 30)
#define GPU_TIMEOUT_S 8
#define SUBJECT_THREADS 3

static const test_case *cases[MAX_CASES];
static size_t case_count;

static struct {
    int list, cpu, real, timeout_s;
    char **patterns;
    int pattern_count;
} options = {.timeout_s = -1};

/* Shared with the children. */
static struct {
    size_t next;
    int passed, failed;
} * progress;

void add_cases(const test_case *added, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (case_count == MAX_CASES)
            abort();
        cases[case_count++] = &added[i];
    }
}

static bool is_wanted(const test_case *c)
{
    bool named = !options.pattern_count;

    for (int i = 0; i < options.pattern_count; i++) {
        const char *pattern = options.patterns[i];

        named |= !fnmatch(pattern, c->name, 0) || !strncmp(pattern, c->name, strlen(pattern));
    }
    return named && (c->size == SMALL || options.real);
}

/* On the GPU if `path` is NULL. Ends the process if the subject has failed. */
static bool run_trial(const test_case *c, const char *path)
{
    trial t = {.on_gpu = !path, .verbose = !path || options.pattern_count};
    size_t workspace_bytes = path ? FB_BASE_WORKSPACE : GPU_WORKSPACE_BYTES;
    fb_error err;

    if ((path ? fb_cpu_open_path(path, SUBJECT_THREADS, &t.subject, &err)
              : fb_cuda_open(&t.subject, &err)) != FB_OK ||
        fb_cpu_open(path ? 1 : 0, &t.reference, &err) != FB_OK) {
        printf("  %s\n", err.message);
        _exit(EXIT_FAILURE);
    }
    t.subject->reserve(t.subject, TRIAL_STAGING_BYTES, workspace_bytes);
    t.reference->reserve(t.reference, TRIAL_STAGING_BYTES, workspace_bytes);
    if (c->run)
        c->run(&t, c->shape);
    else
        check_fixture(&t, c->build, c->shape, c->max_rows);
    if (!expect_finished(&t))
        _exit(EXIT_FAILURE);
    if (t.failed)
        printf("  on %s\n", t.subject->name);
    t.subject->close(t.subject);
    t.reference->close(t.reference);
    return !t.failed;
}

static void run_remaining_cases(void)
{
    for (; progress->next < case_count; progress->next++) {
        const test_case *c = cases[progress->next];
        double start = fb_system_seconds();
        bool passed;

        if (!is_wanted(c))
            continue;
        alarm(options.timeout_s);
        passed = options.cpu || run_trial(c, NULL);
        for (int32_t i = 0; options.cpu && fb_cpu_path_name(i); i++)
            passed &= run_trial(c, fb_cpu_path_name(i));
        printf("%s %s (%.2f s)\n", passed ? "ok" : "FAILED", c->name, fb_system_seconds() - start);
        ++*(passed ? &progress->passed : &progress->failed);
    }
    alarm(0);
}

static void supervise(void)
{
    while (progress->next < case_count) {
        pid_t child = fork();
        int status = EXIT_FAILURE;

        if (child == 0) {
            run_remaining_cases();
            exit(EXIT_SUCCESS);
        }
        if (child > 0 && waitpid(child, &status, 0) == child && status == 0)
            continue;
        printf("FAILED %s (%s)\n",
               progress->next < case_count ? cases[progress->next]->name : "at exit",
               WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "stopped");
        progress->failed++;
        progress->next++;
    }
}

static bool parse_options(int argc, char **argv)
{
    const struct option known[] = {{"list", no_argument, &options.list, 1},
                                   {"cpu", no_argument, &options.cpu, 1},
                                   {"real", no_argument, &options.real, 1},
                                   {"timeout", required_argument, NULL, 't'},
                                   {0}};

    for (int found; (found = getopt_long(argc, argv, "", known, NULL)) != -1;) {
        if (found == '?')
            return false;
        if (found == 't')
            options.timeout_s = (int)strtol(optarg, NULL, 10);
    }
    options.patterns = argv + optind;
    options.pattern_count = argc - optind;
    options.cpu |= !FB_HAS_CUDA || !fb_gpu_present();
    options.real |= !options.cpu || options.list;
    if (options.timeout_s < 0)
        options.timeout_s = options.cpu ? 0 : GPU_TIMEOUT_S;
    return true;
}

int main(int argc, char **argv)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    progress =
        mmap(NULL, sizeof *progress, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (progress == MAP_FAILED || !parse_options(argc, argv))
        return EXIT_FAILURE;
    if (options.list) {
        for (size_t i = 0; i < case_count; i++)
            if (is_wanted(cases[i]))
                puts(cases[i]->name);
        return EXIT_SUCCESS;
    }
    if (options.cpu)
        puts("CUDA is skipped: comparing the CPU's instruction paths and thread counts.");
    supervise();
    printf("%d passed, %d failed\n", progress->passed, progress->failed);
    return progress->failed || !progress->passed ? EXIT_FAILURE : EXIT_SUCCESS;
}

#include "base/system.h"

#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/statvfs.h>
#include <time.h>

#include "base/error.h"
#include "base/numbers.h"
#include "base/path.h"

#define UNLIMITED UINT64_MAX
#define MAX_CPUS 8192

/* Where one version of cgroups keeps its figures. */
typedef struct {
    const char *quota, *period, *period_label;
    const char *limit, *usage, *active_cache, *inactive_cache;
} cgroup_files;

static const cgroup_files V1 = {.quota = "cpu.cfs_quota_us",
                                .period = "cpu.cfs_period_us",
                                .period_label = "",
                                .limit = "memory.limit_in_bytes",
                                .usage = "memory.usage_in_bytes",
                                .active_cache = "\ntotal_active_file ",
                                .inactive_cache = "\ntotal_inactive_file "};
static const cgroup_files V2 = {.quota = "cpu.max",
                                .period = "cpu.max",
                                .period_label = " ",
                                .limit = "memory.max",
                                .usage = "memory.current",
                                .active_cache = "\nactive_file ",
                                .inactive_cache = "\ninactive_file "};

static FILE *open_in(const char *folder, const char *name)
{
    fb_path path;

    return fb_path_format(&path, NULL, "%s/%s", folder, name) == FB_OK ? fopen(path.text, "re")
                                                                       : NULL;
}

/* The number after `label`, or `otherwise` where the file is absent or says "max" or -1. */
static uint64_t read_number(const char *folder, const char *name, const char *label,
                            uint64_t otherwise)
{
    FILE *file = open_in(folder, name);
    char text[8192], *at, *end;
    long long number;

    if (!file)
        return otherwise;
    text[fread(text, 1, sizeof text - 1, file)] = '\0';
    fclose(file);
    at = strstr(text, label);
    if (!at)
        return otherwise;
    at += strlen(label);
    number = strtoll(at, &end, 10);
    return end == at || number < 0 ? otherwise : (uint64_t)number;
}

static void apply_group(fb_resources *resources, const char *group, const cgroup_files *files)
{
    uint64_t quota = read_number(group, files->quota, "", 0);
    uint64_t period = read_number(group, files->period, files->period_label, 0);
    uint64_t limit = read_number(group, files->limit, "", UNLIMITED);
    uint64_t used = read_number(group, files->usage, "", 0);
    uint64_t cache = read_number(group, "memory.stat", files->active_cache, 0) +
                     read_number(group, "memory.stat", files->inactive_cache, 0);

    /* Rounded down: threads that outrun the quota are stopped together for the period's rest. */
    if (quota && period)
        resources->cpus = (int)FB_MIN((uint64_t)resources->cpus, FB_MAX(quota / period, 1));
    used -= FB_MIN(used, cache);
    resources->memory_total_bytes = FB_MIN(resources->memory_total_bytes, limit);
    resources->memory_available_bytes =
        FB_MIN(resources->memory_available_bytes, limit - FB_MIN(limit, used));
}

/* `line` is "id:controllers:path", with no controllers in v2. A container may see only the top of
 * the hierarchy, which is then its own group, so every ancestor is tried. */
static void apply_hierarchy(fb_resources *resources, const char *root, char *line)
{
    const char *controllers;
    char *slash;
    fb_path group;

    strsep(&line, ":");
    controllers = strsep(&line, ":");
    if (!line)
        return;
    line[strcspn(line, "\n")] = '\0';
    do {
        if (fb_path_format(&group, NULL, "%s/sys/fs/cgroup/%s%s", root, controllers, line) == FB_OK)
            apply_group(resources, group.text, *controllers ? &V1 : &V2);
        slash = strrchr(line, '/');
        if (slash)
            *slash = '\0';
    } while (slash);
}

static int affinity_count(void)
{
    cpu_set_t sets[MAX_CPUS / CPU_SETSIZE];

    return sched_getaffinity(0, sizeof sets, sets) == 0 ? CPU_COUNT_S(sizeof sets, sets) : 1;
}

fb_resources fb_system_resources_under(const char *root)
{
    fb_resources resources = {
        .cpus = affinity_count(),
        .memory_total_bytes = read_number(root, "proc/meminfo", "MemTotal:", 0) << 10,
        .memory_available_bytes = read_number(root, "proc/meminfo", "MemAvailable:", 0) << 10,
    };
    FILE *groups = open_in(root, "proc/self/cgroup");
    char line[PATH_MAX];

    if (groups) {
        while (fgets(line, sizeof line, groups))
            apply_hierarchy(&resources, root, line);
        fclose(groups);
    }
    return resources;
}

fb_resources fb_system_resources(void)
{
    return fb_system_resources_under("");
}

fb_status fb_system_free_disk(const char *path, uint64_t *out_bytes, fb_error *err)
{
    struct statvfs disk;
    fb_path copy;

    FB_TRY(fb_path_format(&copy, err, "%s", path));
    for (char *folder = copy.text; statvfs(folder, &disk) != 0; folder = dirname(folder))
        if (errno != ENOENT || strcmp(folder, ".") == 0)
            return fb_fail(err, FB_IO, "%s: %s", path, strerror(errno));
    *out_bytes = (uint64_t)disk.f_bavail * disk.f_frsize;
    return FB_OK;
}

double fb_system_seconds(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

struct timespec fb_system_deadline(int64_t delay_ns)
{
    struct timespec now;

    clock_gettime(CLOCK_REALTIME, &now);
    delay_ns += now.tv_nsec;
    return (struct timespec){now.tv_sec + delay_ns / 1000000000, delay_ns % 1000000000};
}

uint64_t fb_system_random(void)
{
    uint64_t bits = 0;

    while (getrandom(&bits, sizeof bits, 0) < 0 && errno == EINTR)
        continue;
    return bits;
}

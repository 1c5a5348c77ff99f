#include <sched.h>

#include "base/hash.h"
#include "base/numbers.h"
#include "base/system.h"
#include "scratch.h"

#define GIB ((uint64_t)1 << 30)

static void write_machine(const char *root, const char *groups)
{
    scratch_write(root, "proc/meminfo",
                  "MemTotal:       67108864 kB\nMemFree:  1 kB\nMemAvailable:   33554432 kB\n");
    scratch_write(root, "proc/self/cgroup", groups);
}

static void no_limit_gives_the_machine(void **state)
{
    fb_resources found;
    cpu_set_t allowed;

    write_machine(*state, "0::/user\n");
    scratch_write(*state, "sys/fs/cgroup/user/cpu.max", "max 100000\n");
    scratch_write(*state, "sys/fs/cgroup/user/memory.max", "max\n");
    scratch_write(*state, "sys/fs/cgroup/user/memory.current", "4096\n");
    found = fb_system_resources_under(*state);
    sched_getaffinity(0, sizeof allowed, &allowed);
    assert_int_equal(found.cpus, CPU_COUNT(&allowed));
    assert_int_equal(found.memory_total_bytes, 64 * GIB);
    assert_int_equal(found.memory_available_bytes, 32 * GIB);
}

static void v2_limits_come_from_ancestors(void **state)
{
    fb_resources found;

    write_machine(*state, "0::/pod/job\n");
    scratch_write(*state, "sys/fs/cgroup/pod/job/memory.max", "max\n");
    scratch_write(*state, "sys/fs/cgroup/pod/cpu.max", "50000 100000\n");
    scratch_write(*state, "sys/fs/cgroup/pod/memory.max", "8589934592\n");
    scratch_write(*state, "sys/fs/cgroup/pod/memory.current", "5368709120\n");
    scratch_write(*state, "sys/fs/cgroup/pod/memory.stat",
                  "anon 1\ninactive_file 2147483648\nactive_file 1073741824\n");
    found = fb_system_resources_under(*state);
    assert_int_equal(found.cpus, 1);
    assert_int_equal(found.memory_total_bytes, 8 * GIB);
    assert_int_equal(found.memory_available_bytes, 6 * GIB);
}

static void v1_container_sees_its_group_at_the_top(void **state)
{
    fb_resources found;

    write_machine(*state, "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n0::/\n");
    scratch_write(*state, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "150000\n");
    scratch_write(*state, "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
    scratch_write(*state, "sys/fs/cgroup/memory/memory.limit_in_bytes", "4294967296\n");
    scratch_write(*state, "sys/fs/cgroup/memory/memory.usage_in_bytes", "3221225472\n");
    scratch_write(*state, "sys/fs/cgroup/memory/memory.stat",
                  "cache 1\ninactive_file 5\ntotal_inactive_file 1073741824\n");
    found = fb_system_resources_under(*state);
    assert_int_equal(found.cpus, 1);
    assert_int_equal(found.memory_total_bytes, 4 * GIB);
    assert_int_equal(found.memory_available_bytes, 2 * GIB);
}

static void affinity_limits_the_cpus(void **state)
{
    cpu_set_t before, one;

    (void)state;
    sched_getaffinity(0, sizeof before, &before);
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    assert_int_equal(fb_system_resources().cpus, 1);
    assert_true(fb_system_resources().memory_available_bytes > 0);
    sched_setaffinity(0, sizeof before, &before);
}

static void free_disk_looks_above_a_folder_to_come(void **state)
{
    uint64_t bytes = 0;

    assert_ok(fb_system_free_disk(scratch_path(*state, "not/yet").text, &bytes, &err));
    assert_true(bytes > 0);
    scratch_write(*state, "file", "");
    assert_fails(fb_system_free_disk(scratch_path(*state, "file/below").text, &bytes, &err), FB_IO,
                 "file/below: Not a directory");
}

static void names_that_leave_a_folder_are_known(void **state)
{
    const char *inside[] = {"a", "a/b.c", "...", "..a/b..", ".hidden", "é"};
    const char *outside[] = {"", "/a", "..", "../a", "a/../b", "a/", "a//b", "./a", "a\\b", "a\n"};

    (void)state;
    for (size_t i = 0; i < FB_COUNT(inside); i++)
        assert_true(fb_path_stays_inside(inside[i]));
    for (size_t i = 0; i < FB_COUNT(outside); i++)
        assert_false(fb_path_stays_inside(outside[i]));
}

static void sha256_matches_the_standard(void **state)
{
    const char *abc = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    fb_digest whole = fb_sha256_of("abc", 3), other;
    fb_sha256 start, copy;

    (void)state;
    assert_string_equal(fb_digest_to_hex(&whole).text, abc);
    fb_sha256_start(&start);
    fb_sha256_add(&start, "a", 1);
    copy = start;
    fb_sha256_add(&start, "xy", 2);
    fb_sha256_add(&copy, "bc", 2);
    other = fb_sha256_finish(&copy);
    assert_memory_equal(&other, &whole, sizeof whole);
    assert_true(fb_digest_from_hex(abc, &other));
    assert_memory_equal(&other, &whole, sizeof whole);
    assert_false(fb_digest_from_hex(abc + 1, &other));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(no_limit_gives_the_machine),
        scratch_test(v2_limits_come_from_ancestors),
        scratch_test(v1_container_sees_its_group_at_the_top),
        cmocka_unit_test(affinity_limits_the_cpus),
        scratch_test(free_disk_looks_above_a_folder_to_come),
        cmocka_unit_test(names_that_leave_a_folder_are_known),
        cmocka_unit_test(sha256_matches_the_standard),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}

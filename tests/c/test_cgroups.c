/* The default thread count and the free memory, on copies of the files that Linux shows. */
#include "support/scratch.h"

#include <sched.h>

#include "base/cgroup.h"
#include "base/file.h"
#include "base/system.h"

static void put(const char *name, const char *text)
{
    expect_ok(iso_make_parents(scratch_path(name)));
    scratch_json(name, "%s\n", text);
}

static void expect_limits(size_t cores, size_t free_bytes)
{
    const iso_cgroup_limits limits = iso_read_cgroups(scratch_folder());
    assert_int_equal(limits.cores, cores);
    assert_int_equal(limits.free_bytes, free_bytes);
}

static void version_2_takes_the_tightest_group_on_the_way_up(void **state)
{
    (void)state;
    expect_limits(SIZE_MAX, SIZE_MAX);
    put("proc/self/cgroup", "0::/job/step");
    put("sys/fs/cgroup/job/step/cpu.max", "max 100000");
    put("sys/fs/cgroup/job/step/memory.max", "max");
    put("sys/fs/cgroup/other/cpu.max", "100000 100000");
    expect_limits(SIZE_MAX, SIZE_MAX);
    put("sys/fs/cgroup/cpu.max", "800000 100000");
    put("sys/fs/cgroup/job/cpu.max", "250000 100000");
    put("sys/fs/cgroup/job/memory.max", "1000");
    put("sys/fs/cgroup/job/memory.stat", "anon 300\nfile 600\nanon_thp 7");
    expect_limits(3, 700);
    put("proc/self/cgroup", "0::/");
    expect_limits(8, SIZE_MAX);
}

static void version_1_finds_a_container_at_the_top_of_its_mount(void **state)
{
    (void)state;
    put("proc/self/cgroup", "4:memory:/job\n3:cpu,cpuacct:/docker/abc\n0::/");
    put("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000");
    put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1");
    expect_limits(SIZE_MAX, SIZE_MAX);
    put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000");
    put("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712");
    put("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "1000");
    put("sys/fs/cgroup/memory/job/memory.stat", "rss 1\ntotal_rss 1200");
    expect_limits(1, 0);
}

static void the_cores_follow_the_affinity(void **state)
{
    (void)state;
    cpu_set_t one = {0};
    CPU_SET(iso_first_core(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    assert_int_equal(iso_host_cores(), 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(version_2_takes_the_tightest_group_on_the_way_up),
        scratch_test(version_1_finds_a_container_at_the_top_of_its_mount),
        cmocka_unit_test(the_cores_follow_the_affinity),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

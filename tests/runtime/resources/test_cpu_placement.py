from splitserve.runtime.resources.cpu_placement import Cores, CpuPlacement, place_on_cores

EIGHT_WITH_SIBLINGS = Cores(tuple((core, core + 8) for core in range(8)))


def test_ranks_divide_the_physical_cores_between_them():
    assert place_on_cores(3, EIGHT_WITH_SIBLINGS) == [
        CpuPlacement(2, (0, 8, 1, 9)),
        CpuPlacement(3, (2, 10, 3, 11, 4, 12)),
        CpuPlacement(3, (5, 13, 6, 14, 7, 15)),
    ]


def test_a_lone_rank_takes_the_whole_machine():
    assert place_on_cores(1, EIGHT_WITH_SIBLINGS) == [CpuPlacement(8)]


def test_more_ranks_than_cores_float_with_one_thread_each():
    assert place_on_cores(9, EIGHT_WITH_SIBLINGS) == [CpuPlacement(1)] * 9


def test_a_container_s_quota_limits_the_threads():
    assert place_on_cores(2, Cores(EIGHT_WITH_SIBLINGS.physical, quota=4)) == [CpuPlacement(2)] * 2


def test_a_thread_count_that_the_user_chose_is_kept():
    assert place_on_cores(2, EIGHT_WITH_SIBLINGS, threads=6) == [CpuPlacement(6)] * 2

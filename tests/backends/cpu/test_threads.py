"""The pool: its size, and its safety under Python threads and forks."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from processes import run_python

import cysinga as cs
from cysinga import functional, tensor
from cysinga._backends.cpu import runtime
from cysinga._backends.cpu.cores import usable_cores
from cysinga._utils.cgroups import memory_limit


def version_1(groups, controllers, quota):
    folder = f"sys/fs/cgroup/{controllers}/cpu.cfs"
    return {
        "proc/self/cgroup": groups,
        f"{folder}_quota_us": quota,
        f"{folder}_period_us": "100000",
    }


SIBLINGS = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, 8),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "250000 100000"}, 3),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "10000 100000"}, 1),
        ({"proc/self/cgroup": "0::/pod/app", "sys/fs/cgroup/pod/cpu.max": "200000 100000"}, 2),
        (version_1("4:memory:/other\n3:cpu,cpuacct:/docker/abc", "cpu,cpuacct", "400000"), 4),
        (version_1("1:cpu:/", "cpu", "-1"), 8),
        (version_1("2:cpuacct,cpu:/job", "cpu", "300000"), 3),
        ({SIBLINGS.format(n): f"{n % 4},{n % 4 + 4}" for n in range(8)}, 4),
    ],
)
@pytest.mark.posix
def test_the_default_size_follows_affinity_and_quota(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == expected


@pytest.mark.posix
def test_the_memory_limit_is_the_least_of_the_groups(tmp_path):
    files = {
        "proc/self/cgroup": "5:memory:/slurm/job\n0::/pod",
        "sys/fs/cgroup/memory/slurm/memory.limit_in_bytes": "9000",
        "sys/fs/cgroup/pod/memory.max": "max",
        "sys/fs/cgroup/memory.max": "7000",
    }
    limits = []
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
        limits.append(memory_limit(tmp_path))
    assert limits == [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), 9000, 9000, 7000]


def test_the_environment_chooses_threads_and_instructions():
    code = """
        import cysinga as cs
        print(cs.get_num_threads(), cs._backends.cpu.runtime.current_variant())
    """
    result = run_python(code, CYSINGA_NUM_THREADS="3", CYSINGA_SIMD="baseline")
    assert result.stdout.split() == ["3", "baseline"]
    assert "CYSINGA_SIMD=mmx: this machine can run" in run_python(code, CYSINGA_SIMD="mmx").stderr


@pytest.mark.skipif("CYSINGA_SIMD" in os.environ, reason="the variant was chosen by hand")
def test_the_default_variant_is_the_widest_that_the_processor_has():
    runnable = runtime.runnable_variants()
    expected = next(name for name in ("avx512", "avx2", "baseline") if name in runnable)
    assert runtime.current_variant() == expected


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (1.5, TypeError)])
def test_a_bad_thread_count_is_refused(count, error):
    with pytest.raises(error, match="set_num_threads: count"):
        cs.set_num_threads(count)


def test_python_threads_share_the_pool_and_blas():
    cs.set_num_threads(3)
    x, w = tensor.randn((8, 16, 16, 16)), tensor.randn((16, 16, 3, 3))
    a = tensor.randn((200, 200), "float64")

    def work(_):
        return tensor.to_numpy(functional.conv2d(x, w)), tensor.to_numpy(a @ a.T)

    expected = work(0)
    with ThreadPoolExecutor(4) as threads:
        for result in threads.map(work, range(60)):
            np.testing.assert_array_equal(result[0], expected[0])
            np.testing.assert_array_equal(result[1], expected[1])


@pytest.mark.posix
def test_a_child_forked_in_the_middle_of_a_kernel_can_compute():
    code = """
        import os, signal, threading
        import cysinga as cs
        from cysinga import functional, tensor

        cs.set_num_threads(3)
        x, w = tensor.randn((16, 16, 32, 32)), tensor.randn((16, 16, 3, 3))
        a = tensor.randn((300, 300), "float64")

        def work():
            return functional.conv2d(x, w).sum().item(), (a @ a).sum().item()

        expected, done = work(), threading.Event()

        def keep_busy():
            while not done.is_set():
                work()

        busy = threading.Thread(target=keep_busy)
        busy.start()
        for _ in range(20):
            if (child := os.fork()) == 0:
                signal.alarm(20)
                os._exit(work() != expected)
            print(os.waitpid(child, 0)[1], flush=True)
        done.set()
    """
    assert run_python(code).stdout.split() == ["0"] * 20


def test_scipys_blas_is_held_to_one_thread_and_gets_its_own_back():
    code = """
        import threading, time
        import threadpoolctl
        from cysinga import tensor

        blas = threadpoolctl.ThreadpoolController().select(internal_api="openblas")
        blas.limit(limits=3)
        a, seen = tensor.ones((1000, 1000), "float64"), set()
        busy = threading.Thread(target=lambda: [a @ a for _ in range(3)])
        busy.start()
        while busy.is_alive():
            seen.update(it["num_threads"] for it in blas.info())
            time.sleep(0.001)
        print(min(seen, default=0), *{it["num_threads"] for it in blas.info()})
    """
    pytest.importorskip("threadpoolctl")
    result = run_python(code)
    if result.stdout.split() == ["0"]:
        pytest.skip("this SciPy does not bundle OpenBLAS")
    assert result.stdout.split() == ["1", "3"], result.stderr

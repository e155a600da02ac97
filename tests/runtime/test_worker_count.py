"""The choice of the number of threads."""

import os
from functools import partial

import pytest
from support import references

import gqda
from gqda._backends.cpu import threads


def test_workers_is_validated_and_limited_by_environment_and_job_size(clean_data, monkeypatch):
    model = gqda.fit(*clean_data, "plugin")
    for workers in (0, -2, 1.5, "all"):
        with pytest.raises((ValueError, TypeError), match="workers"):
            model.predict(clean_data[0], workers=workers)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert [threads.choose_workers(workers, 1e9) for workers in (None, 3)] == [1, 3]
    assert threads.choose_workers(3, 1e4) == 1


@pytest.mark.parametrize(
    ("cgroup_text", "quota_files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/outside", {"cpu.max": "400000 100000"}, 4),
        (
            "4:cpu,cpuacct:/x\n2:memory:/",
            {"cpu/cpu.cfs_quota_us": "3", "cpu/cpu.cfs_period_us": "1"},
            3,
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ("", {}, 64),
    ],
)
def test_default_worker_count_respects_cgroup_quota(
    tmp_path, monkeypatch, cgroup_text, quota_files, expected
):
    for name, text in {"cgroup": cgroup_text, **quota_files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(
        threads, "read_cpu_quota", partial(threads.read_cpu_quota, tmp_path / "cgroup", tmp_path)
    )
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert [threads.choose_workers(workers, 1e9) for workers in (None, 80)] == [expected, 80]


def test_python_cpu_count_limits_worker_count():
    code = "import gqda; gqda.show_config()"
    result = references.run_python(code, env=os.environ | {"PYTHON_CPU_COUNT": "1"})
    assert "threads: up to 1\n" in result.stdout

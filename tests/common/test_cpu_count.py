"""The default number of threads and workers."""

import os

import pytest
from helpers.processes import get_output, start_script

from shardivf.common import cgroups
from shardivf.model import limits
from shardivf.model.options import get_usable_cpu_count

V1_MOUNT = "cgroup cgroup rw,cpu,cpuacct"
V2_MOUNT = "cgroup2 cgroup2 rw"


def make_v1_files(directory, quota):
    return {
        f"{directory}/cpu.cfs_quota_us": f"{quota}\n",
        f"{directory}/cpu.cfs_period_us": "100000\n",
    }


@pytest.mark.parametrize(
    ("membership", "mount_root", "file_system", "contents", "expected"),
    [
        ("0::/", "/", V2_MOUNT, {"cpu.max": "200000 100000\n"}, 2),
        ("0::/", "/", V2_MOUNT, {"cpu.max": "125000 50000\n"}, 3),
        ("0::/", "/", V2_MOUNT, {"cpu.max": "1000 100000\n"}, 1),
        ("0::/", "/", V2_MOUNT, {"cpu.max": "max 100000\n"}, 64),
        ("0::/", "/", V2_MOUNT, {"cpu.max": "9900000 100000\n"}, 64),
        ("0::/", "/", V2_MOUNT, {"cpu.max": ""}, 64),
        (
            "0::/a/b:c",
            "/",
            V2_MOUNT,
            {"a/cpu.max": "300000 100000", "a/b:c/cpu.max": "max 100000"},
            3,
        ),
        (
            "0::/a/b",
            "/",
            V2_MOUNT,
            {"a/cpu.max": "800000 100000", "a/b/cpu.max": "400000 100000"},
            4,
        ),
        ("0::/a", "/", V2_MOUNT, {"sibling/cpu.max": "100000 100000"}, 64),
        (
            "3:cpuset:/x\n2:cpu,cpuacct:/a/b\n0::/",
            "/",
            V1_MOUNT,
            make_v1_files("a", 500000) | make_v1_files("a/b", -1),
            5,
        ),
        ("2:cpu,cpuacct:/docker/id", "/docker/id", V1_MOUNT, make_v1_files(".", 150000), 2),
        ("2:cpu,cpuacct:/docker/id/job", "/docker/id", V1_MOUNT, make_v1_files("job", 600000), 6),
        ("2:cpu:/", "/", V1_MOUNT, make_v1_files(".", -1), 64),
        ("", "/", V2_MOUNT, {}, 64),
    ],
)
def test_cgroup_quota_limits_the_cpu_count(
    tmp_path, monkeypatch, membership, mount_root, file_system, contents, expected
):
    mount_point = tmp_path / "control groups"
    for name, content in contents.items():
        (mount_point / name).parent.mkdir(parents=True, exist_ok=True)
        (mount_point / name).write_text(content)
    escaped_mount_point = str(mount_point).replace(" ", r"\040")
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    (tmp_path / "mountinfo").write_text(
        "1 0 8:1 / / rw - ext4 /dev/sda rw\n"
        f"2 1 0:9 {mount_root} {escaped_mount_point} rw shared:4 - {file_system}\n"
    )
    monkeypatch.setattr(cgroups, "PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    assert get_usable_cpu_count() == expected


@pytest.mark.parametrize(("value", "expected"), [(1, 1), (37, 37), (5000, limits.MAX_THREAD_COUNT)])
def test_python_cpu_count_sets_the_cpu_count_without_cgroups(tmp_path, value, expected):
    source = """
        import pathlib, sys
        from shardivf.common import cgroups
        from shardivf.model import options
        cgroups.PROCESS_DIRECTORY = pathlib.Path(sys.argv[1])
        print(options.get_usable_cpu_count())
    """
    environment = os.environ | {"PYTHON_CPU_COUNT": str(value)}
    assert get_output(start_script(source, tmp_path, env=environment)) == str(expected)

"""The CPU quota that Linux control groups (v1 and v2) impose on this process."""

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROCESS_DIRECTORY = Path("/proc/self")


def read_cpu_quota() -> float:
    """Return the smallest quota of this process's cgroups and their visible ancestors, in cores.

    The result is `math.inf` if there is no quota or none can be read.
    """
    try:
        return min(map(_read_group_quota, _iterate_group_directories()), default=math.inf)
    except OSError, ValueError:
        return math.inf


def _read_process_lines(name: str) -> list[str]:
    return os.fsdecode((PROCESS_DIRECTORY / name).read_bytes()).rstrip("\n").split("\n")


def _parse_mount_path(field: str) -> Path:
    """Decode a path from mountinfo, where whitespace and backslashes are octal escapes."""
    return Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field))


def _iterate_group_directories() -> Iterator[Path]:
    """Yield the mounted directories of this process's cgroups and of their ancestors."""
    group_paths = {}  # By file system type.
    for line in _read_process_lines("cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers:
            group_paths["cgroup2"] = PurePosixPath(path)
        elif "cpu" in controllers.split(","):
            group_paths["cgroup"] = PurePosixPath(path)
    for line in _read_process_lines("mountinfo"):
        mount_fields, _, file_system_fields = line.partition(" - ")
        group_path = group_paths.get(file_system_fields.partition(" ")[0])
        if group_path is None:
            continue
        mount_root, mount_point = map(_parse_mount_path, mount_fields.split(" ")[3:5])
        # A container may mount only a subtree. Other v1 hierarchies have no quota files.
        for ancestor in (group_path, *group_path.parents):
            if ancestor.is_relative_to(mount_root):
                yield mount_point / ancestor.relative_to(mount_root)


def _read_group_quota(directory: Path) -> float:
    """Return the quota of the cgroup at `directory` in cores, or `math.inf`."""
    for file_names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        try:
            content = " ".join((directory / name).read_text() for name in file_names)
            quota, period = map(int, content.split())
        except OSError, ValueError:  # In v2, "max" means no quota.
            continue
        if quota > 0 and period > 0:  # In v1, -1 means no quota.
            return quota / period
    return math.inf

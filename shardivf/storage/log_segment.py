"""The names and sizes of the segment files that make up the log."""

import re
from dataclasses import dataclass

from shardivf.common.filesystem import FileMapping

# A segment holds up to 1 / SEGMENTS_PER_LOG of the log, so compacting one needs little free space.
SEGMENTS_PER_LOG = 16
# The capacity of a segment while the log is small.
MIN_SEGMENT_BYTES = 1 << 20
# The capacity of a segment once the log is large.
MAX_SEGMENT_BYTES = 1 << 29
_SEGMENT_NAME_REGEX = re.compile(r"log-([0-9]{16})")


@dataclass(eq=False)
class Segment:
    """One mapped file of the log.

    Attributes:
        number: The number in its file name. Later segments have larger numbers.
        first_frame: The number of its first frame.
        mapping: Its memory mapping, whose size is the segment's capacity.
        size_bytes: The total size of its committed frames.
    """

    number: int
    first_frame: int
    mapping: FileMapping
    size_bytes: int = 0


def get_segment_name(segment_number: int) -> str:
    return f"log-{segment_number:016d}"


def parse_segment_numbers(file_names: list[str]) -> list[int]:
    """Return the numbers of the segments among `file_names`, in the same order."""
    matches = map(_SEGMENT_NAME_REGEX.fullmatch, file_names)
    return [int(match[1]) for match in matches if match]


def get_segment_capacity(log_bytes: int) -> int:
    """Return the size in bytes to which the last segment may grow, in a log of `log_bytes`."""
    return min(max(log_bytes // SEGMENTS_PER_LOG, MIN_SEGMENT_BYTES), MAX_SEGMENT_BYTES)


def get_max_frame_bytes(log_bytes: int) -> int:
    """Return the size above which a batch is split over segments, in a log of `log_bytes`."""
    return max(get_segment_capacity(log_bytes), 2 * MIN_SEGMENT_BYTES)

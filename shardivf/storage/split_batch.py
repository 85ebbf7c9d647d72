"""The segments of a batch that is too large for one frame.

Each frame of such a batch gets a segment of its own, so that log compaction needs little free
space. `Log` commits them atomically in three steps:

1. The manifest lists the new segments and an empty last segment, all with the same first frame
   number. A replay therefore finds no frames in them, whatever they contain.
2. The frames are written and synced.
3. A manifest with the real first frame numbers replaces that one, which commits the batch.
"""

import contextlib

from shardivf.common.filesystem import Directory, File
from shardivf.storage.log_format import FrameBuffer
from shardivf.storage.log_segment import Segment, get_segment_name
from shardivf.storage.metadata_files import ManifestEntry


class SplitBatch:
    """Uncommitted `frames`, numbered from `first_frame`, and the segments that receive them."""

    def __init__(self, frames: list[FrameBuffer], first_frame: int) -> None:
        self.segments: list[Segment] = []
        self.end_frame = first_frame + len(frames)
        self._frames = frames
        self._first_frame = first_frame
        self._files: list[File] = []

    def create_segments(
        self, directory: Directory, first_segment_number: int, exit_stack: contextlib.ExitStack
    ) -> None:
        """Create and map an empty segment for each frame. `exit_stack` closes their files."""
        for segment_number, frame in enumerate(self._frames, first_segment_number):
            file = directory.create_file(get_segment_name(segment_number))
            exit_stack.callback(file.close)
            self._files.append(file)
            mapping = file.map(len(frame.data))
            self.segments.append(Segment(segment_number, self._first_frame, mapping))

    def write_frames(self) -> None:
        """Write and sync each frame. The manifest must already list the segments."""
        for index, (frame, file) in enumerate(zip(self._frames, self._files, strict=True)):
            frame.write_header(self._first_frame + index, 0)
            file.write(0, frame.data)
            file.sync()

    def get_manifest_entries(self) -> list[ManifestEntry]:
        """Return the entries for these segments in the manifest that commits the batch."""
        return [
            ManifestEntry(segment.number, frame_number)
            for frame_number, segment in enumerate(self.segments, self._first_frame)
        ]

    def mark_committed(self) -> None:
        """Update the segments, once that manifest is durable."""
        for index, (frame, segment) in enumerate(zip(self._frames, self.segments, strict=True)):
            segment.first_frame = self._first_frame + index
            segment.size_bytes = len(frame.data)

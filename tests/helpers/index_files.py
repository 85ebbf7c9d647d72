"""Reading and corrupting the files of an index directory."""

from pathlib import Path


def read_files(directory):
    """Return the contents of each file in `directory`, by name."""
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def flip_bits(path, offset, mask=0x10):
    """Invert the bits of `mask` in one byte. The file is not truncated, so it may be mapped."""
    with open(path, "r+b") as file:
        data = file.read()
        file.seek(offset % len(data))
        file.write(bytes([data[offset] ^ mask]))

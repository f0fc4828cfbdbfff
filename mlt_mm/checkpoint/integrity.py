"""Verifies the CRC-32 checksums of a `.pth` archive, which `torch.load` ignores."""

import zipfile
from pathlib import Path
from typing import IO

from ..utils.errors import UsageError

_ZIP_SIGNATURE = b"PK\x03\x04"  # torch uses it to distinguish an archive from its legacy format
_DOS_DIRECTORY_ATTRIBUTE = 0x10


def verify_checksums(file: Path | IO[bytes], name: str) -> None:
    """Raise a UsageError if `file` is a damaged archive. A stream keeps its position."""
    if isinstance(file, Path):
        with file.open("rb") as stream:
            return verify_checksums(stream, name)
    position = file.tell()
    try:
        if file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE:
            _verify_archive(file)
    except Exception as error:  # zipfile raises many types for damaged headers
        raise UsageError(
            f"{name} is damaged and cannot be read as a checkpoint: {error}. "
            "Copy or download it again, or use an earlier checkpoint."
        ) from error
    finally:
        file.seek(position)


def _verify_archive(file: IO[bytes]) -> None:
    with zipfile.ZipFile(file) as archive:
        entries = archive.infolist()
        for entry in entries:
            # torch would skip such an entry, and return uninitialized memory.
            if entry.external_attr & _DOS_DIRECTORY_ATTRIBUTE and entry.file_size:
                raise zipfile.BadZipFile(f"its entry {entry.filename} is marked as a directory")
        # After `torch.serialization.set_crc32_options(False)`, torch writes 0 for every checksum.
        if any(entry.CRC for entry in entries) and (damaged_entry := archive.testzip()):
            raise zipfile.BadZipFile(f"its entry {damaged_entry} fails the CRC-32 check")

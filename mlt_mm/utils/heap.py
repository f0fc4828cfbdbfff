"""Returning freed memory to the operating system."""

import ctypes

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it


def release_freed_memory() -> None:
    """Trim the heap. glibc keeps freed blocks of up to 32 MB resident, several hundred MB in total."""
    if _malloc_trim:
        _malloc_trim(0)

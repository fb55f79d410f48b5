"""Frees a part of an array, which numpy can only free whole."""

import ctypes
import mmap
from typing import Any

from numpy.typing import NDArray

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def release_pages(part: NDArray[Any]) -> None:
    """Gives the system the pages that lie wholly within `part`. Their content is lost."""
    assert part.flags.c_contiguous and part.flags.writeable
    start, end = part.ctypes.data, part.ctypes.data + part.nbytes
    start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if end > start:
        _madvise(start, end - start, mmap.MADV_DONTNEED)

"""XNNPACK's worker threads."""

import os

from xnnlower.runtime.errors import LibraryError
from xnnlower.runtime.library import SHARED_POOL, SHARED_POOL_HANDLE, SHARED_POOL_SIZE, ffi, xnnpack

MAX_THREADS = 1024


class ThreadPool:
    """`threads` counts the calling thread, so one thread needs no pool. None means one for each usable CPU."""

    def __init__(self, threads: int | None) -> None:
        if threads is not None and not 1 <= threads <= MAX_THREADS:
            raise ValueError(f"threads must be from 1 to {MAX_THREADS}, not {threads}")
        self.handle, self._is_own = ffi.NULL, False
        if threads == 1:
            return
        library = xnnpack()
        if hasattr(library, "pthreadpool_create"):
            usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
            if (count := threads or usable) > 1:
                self.handle, self._is_own = ffi.gc(library.pthreadpool_create(count), library.pthreadpool_destroy), True
            return
        # The macOS wheel can't make a pool, so ExecuTorch's own one is borrowed.
        size = getattr(library, SHARED_POOL_SIZE)(getattr(library, SHARED_POOL)())
        if threads not in (None, size):
            raise LibraryError(f"this executorch wheel can run XNNPACK on 1 or {size} threads, and not on {threads}")
        self.handle = getattr(library, SHARED_POOL_HANDLE)()

    def close(self) -> None:
        if self._is_own:
            ffi.release(self.handle)

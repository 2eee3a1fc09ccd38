"""XNNPACK's worker threads."""

import os

from xnnlower.runtime.library import ffi, xnnpack

MAX_THREADS = 1024


class ThreadPool:
    """`threads` counts the calling thread, so one thread needs no pool. None means one for each usable CPU."""

    def __init__(self, threads: int | None) -> None:
        if threads is None:
            threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        if not 1 <= threads <= MAX_THREADS:
            raise ValueError(f"threads must be from 1 to {MAX_THREADS}, not {threads}")
        self.handle = ffi.NULL
        if threads > 1:
            library = xnnpack()
            self.handle = ffi.gc(library.pthreadpool_create(threads), library.pthreadpool_destroy)

    def close(self) -> None:
        if self.handle != ffi.NULL:
            ffi.release(self.handle)

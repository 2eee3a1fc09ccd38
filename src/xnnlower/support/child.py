"""An object in a process of its own, which keeps its crashes, logs, memory and global settings from the caller.

The calls go through a `multiprocessing` manager. `subprocess` starts it, since `multiprocessing` would run the caller's
script a second time.
"""

import contextlib
import multiprocessing
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
from multiprocessing.connection import Listener
from multiprocessing.managers import BaseManager
from pathlib import Path
from typing import Any


class Crash(Exception):
    """The child ended during a call. The message is its signal or exit status."""


class _Manager(BaseManager):
    build: Any


_Manager.register("build")


class Child(contextlib.AbstractContextManager):
    """Starts at once, so that it imports while the caller works. After a crash, the next call starts a new one."""

    _process: subprocess.Popen[bytes]
    _object: Any

    def __init__(self, factory: str, *arguments: Any) -> None:
        """`factory` is "module:name", and makes the object from `arguments`."""
        self._factory, self._arguments = factory, arguments
        self._folder = tempfile.TemporaryDirectory(prefix="xnnlower-", ignore_cleanup_errors=True)
        self.log = Path(self._folder.name, "log")  # What the child printed during the latest call.
        self._start()

    def call(self, method: str, *arguments: Any) -> Any:
        """Raises what the method raises, or Crash."""
        if self._process.returncode is not None:
            self._start()
        self.log.write_bytes(b"")
        try:
            self._object = self._object or self._connect()
            return getattr(self._object, method)(*arguments)
        except (EOFError, ConnectionError):
            self._process.communicate()
            status = self._process.returncode
            raise Crash(signal.Signals(-status).name if status < 0 else f"exit status {status}") from None

    def __exit__(self, *exception: object) -> None:
        with self._process:
            self._process.kill()
        self._folder.cleanup()

    def _start(self) -> None:
        with Listener() as free:
            self._address, self._object = free.address, None
        # The child imports from where the caller does. -P keeps the working directory from shadowing a package.
        command = [sys.executable, "-P", "-m", __name__, self._factory, str(self._address)]
        key, path = multiprocessing.current_process().authkey.hex(), os.pathsep.join(filter(None, sys.path))
        environment = {**os.environ, "XNNLOWER_KEY": key, "PYTHONPATH": path}
        with self.log.open("ab") as log:
            pipe = subprocess.PIPE
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=environment)

    def _connect(self) -> Any:
        if not (self._process.stdout and self._process.stdout.readline()):
            raise EOFError
        manager = _Manager(self._address)
        manager.connect()
        return manager.build(*self._arguments)


def _serve(factory: str, address: str) -> None:
    pipe = os.dup(1)
    os.dup2(2, 1)  # The caller reads one line of the pipe, and no more.
    _Manager.register("build", pkgutil.resolve_name(factory))
    server = _Manager(address, bytes.fromhex(os.environ["XNNLOWER_KEY"])).get_server()
    os.write(pipe, b"listening\n")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.stdin.read()  # It closes when the caller ends, however that happens.


if __name__ == "__main__":
    _serve(*sys.argv[1:])

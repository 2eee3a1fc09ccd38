"""A stand-in for adb, whose phone is a folder and whose shell is this machine's."""

import os
import sys

_ADB = """#!{python} -S
import pathlib, shutil, subprocess, sys
home, words = pathlib.Path({home!r}), sys.argv[1:]
if words == ["devices"]:
    sys.exit(print("* daemon started successfully\\nList of devices attached\\n" + (home / "devices").read_text()))
if (home / "unplugged").exists():
    sys.exit(f"adb: device '{{words[1]}}' not found")
action, *rest = (word.replace("/data/local/tmp", str(home / "storage")) for word in words[2:])
if action == "push":
    shutil.copy(*rest)
else:
    command = 'getprop() {{ echo "Test $1"; }}; ' + " ".join(rest)
    output = subprocess.run(["sh", "-c", command], stdout=subprocess.PIPE, text=True).stdout
    sys.exit("adb: connection closed" if (home / "unplugged").exists() else print(output))
"""


class Phone:
    def __init__(self, home, monkeypatch):
        self.home, self.runner = home, home / "executor runner; $(touch injected)"
        (home / "storage").mkdir(parents=True)
        (home / "adb").write_text(_ADB.format(python=sys.executable, home=str(home)))
        (home / "adb").chmod(0o755)
        self.list("phone-1\tdevice")
        self.runner.touch()
        monkeypatch.setenv("PATH", f"{home}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("ANDROID_SERIAL", raising=False)

    def list(self, *devices):
        (self.home / "devices").write_text("\n".join(devices))

    @property
    def is_clean(self):
        return not any((self.home / "storage").iterdir())

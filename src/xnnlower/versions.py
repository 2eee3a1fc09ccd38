"""Checks the installed ExecuTorch and torch before anything that depends on their internals is imported."""

from importlib import metadata

from packaging.specifiers import SpecifierSet
from packaging.version import Version

# Both are used by private names, which any release may change.
SUPPORTED = {"executorch": SpecifierSet(">=1.5.1,<1.7"), "torch": SpecifierSet(">=2.13,<2.16")}


def require_supported_executorch() -> None:
    for package, versions in SUPPORTED.items():
        installed = metadata.version(package)
        if Version(installed).base_version not in versions:
            wanted = f"{package}{versions}"
            raise ImportError(f"xnnlower needs {wanted}, but {installed} is installed. Run: pip install '{wanted}'")

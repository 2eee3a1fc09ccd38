"""Checks the installed ExecuTorch before anything that depends on its internals is imported."""

from importlib import metadata

from packaging.specifiers import SpecifierSet
from packaging.version import Version

SUPPORTED = SpecifierSet(">=1.5.1,<1.7")


def require_supported_executorch() -> None:
    installed = metadata.version("executorch")
    if Version(installed).base_version not in SUPPORTED:
        raise ImportError(
            f"xnnlower supports ExecuTorch 1.5.1 and 1.6, but {installed} is installed. "
            f"Run: pip install 'executorch{SUPPORTED}'"
        )

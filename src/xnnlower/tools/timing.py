"""Another name for `xnnlower.runtime.timing`, which scripts import."""

from xnnlower.runtime.timing import *  # noqa: F403

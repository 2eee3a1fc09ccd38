"""Another name for `xnnlower.stock.runtime`, which scripts import."""

from xnnlower.stock.runtime import *  # noqa: F403

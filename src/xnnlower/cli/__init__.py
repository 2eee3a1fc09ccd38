"""The `xnnlower` command: arguments in, and the reports of `xnnlower.tools` out."""

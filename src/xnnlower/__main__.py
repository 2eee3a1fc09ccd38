"""`python -m xnnlower` is the `xnnlower` command."""

import sys

from xnnlower.cli.main import main

if __name__ == "__main__":
    sys.exit(main())

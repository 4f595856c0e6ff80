"""The `scull` command."""

import signal
import sys

from scull import _native


def main() -> None:
    # Python's own handler would not run until the command returned.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(_native.command(["scull", *sys.argv[1:]]))


if __name__ == "__main__":
    main()

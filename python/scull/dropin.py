"""Makes `import paddle.inference` resolve to Scull, in this process only.

python -m scull.dropin SCRIPT [ARGUMENT ...]
python -m scull.dropin -m MODULE [ARGUMENT ...]
"""

import os
import runpy
import sys
from pathlib import Path

from scull import _paddle

__all__ = ["install"]


def install() -> None:
    """Stands in for `paddle` from now on. Fails if the real one has been imported already."""
    _paddle.install()


def _main(arguments: list[str]) -> int:
    match arguments:
        case ["-m", module, *rest]:
            install()
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *_] if not script.startswith("-"):
            if not Path(script).exists():
                print(f"error: cannot open '{script}': no such file", file=sys.stderr)
                return 2
            install()
            sys.argv = arguments
            # As `python SCRIPT` does, import from beside the script and not the working directory.
            if not sys.flags.safe_path:
                sys.path[0] = os.fspath(Path(script).resolve().parent)
            runpy.run_path(script, run_name="__main__")
        case ["-h" | "--help"]:
            print(__doc__)
        case _:
            print(__doc__, file=sys.stderr)
            return 2
    return 0


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))

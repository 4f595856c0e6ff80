"""Runs a program's models on Scull, with no change to the program.

python -m scull.dropin [OPTION ...] SCRIPT [ARGUMENT ...]
python -m scull.dropin [OPTION ...] -m MODULE [ARGUMENT ...]

`paddle.inference` becomes Scull's, in this process and its `multiprocessing` workers.

--onnxruntime     So does `onnxruntime`
--without-paddle  Stand in for the rest of Paddle too, even where it is installed
"""

from __future__ import annotations

import os
import runpy
import sys
from pathlib import Path

from scull._dropin import HERE
from scull._errors import Error

__all__ = ["install"]

_OPTIONS = ("--onnxruntime", "--without-paddle")


def install(*, onnxruntime: bool = False, without_paddle: bool = False) -> None:
    """Takes effect from now on. Fails if a package that it replaces has been imported already."""
    folders = {"paddle": "without_paddle" if without_paddle else "beside_paddle"}
    folders |= {"onnxruntime": "for_onnxruntime"} if onnxruntime else {}
    wanted = {
        name: str(HERE / own) for name, own in folders.items() if str(HERE / own) not in sys.path
    }
    for name in wanted:
        if name in sys.modules:
            raise Error(f"{name} is imported already: call scull.dropin.install() first", "option")
    sys.path[:0] = wanted.values()


def _main(arguments: list[str]) -> int:
    options = set()
    while arguments and arguments[0] in _OPTIONS:
        options.add(arguments.pop(0))
    if arguments in (["-h"], ["--help"]):
        print(__doc__)
        return 0
    is_module = len(arguments) > 1 and arguments[0] == "-m"
    if not is_module and (not arguments or arguments[0].startswith("-")):
        print(__doc__, file=sys.stderr)
        return 2
    if not is_module and not Path(arguments[0]).exists():
        print(f"error: cannot open '{arguments[0]}': no such file", file=sys.stderr)
        return 2
    sys.argv = arguments[is_module:]
    # As `python SCRIPT` does, import from beside the script and not the working directory.
    if not (is_module or sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = os.fspath(Path(sys.argv[0]).resolve().parent)
    install(onnxruntime="--onnxruntime" in options, without_paddle="--without-paddle" in options)
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
    return 0


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))

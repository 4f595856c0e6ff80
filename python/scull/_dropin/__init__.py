"""How `scull.dropin` answers imports.

Each folder here has one small module, named as the package that it replaces. The drop-in puts the
folder first on `sys.path`, which `multiprocessing` hands to its workers. So nothing is imported
before the program asks for it, and workers get Scull too.
"""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType

HERE = Path(__file__).parent
_INNER = ("", "._pybind_state", ".onnxruntime_pybind11_state", ".onnxruntime_inference_collection")


def real_package(name: str) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name, [own for own in sys.path if Path(own).parent != HERE])
    # A folder without code is what an uninstalled package leaves behind.
    return spec if spec and spec.origin else None


def import_paddle() -> None:
    """The real one, with Scull's `inference`."""
    spec = real_package("paddle")
    if not (spec and spec.loader):
        import_module("scull._dropin.stand_in").install()
        return
    paddle = sys.modules["paddle"] = module_from_spec(spec)
    spec.loader.exec_module(paddle)
    inference = sys.modules["paddle.inference"] = import_module("scull.inference")
    vars(paddle).update(inference=inference)


def import_onnxruntime() -> None:
    """Scull's API, with the real package's tools, such as `quantization`, if it is installed."""
    ours, real = import_module("scull.onnxruntime"), real_package("onnxruntime")
    package = sys.modules["onnxruntime"] = ModuleType("onnxruntime", ours.__doc__)
    package.__spec__ = ModuleSpec("onnxruntime", None, origin=ours.__file__, is_package=True)
    package.__path__ = [*((real and real.submodule_search_locations) or ())]
    for inner in _INNER:
        sys.modules[f"onnxruntime.capi{inner}"] = import_module(f"scull.onnxruntime.capi{inner}")
    names = (*ours.__all__, "__all__", "__file__", "__version__", "capi")
    vars(package).update({name: getattr(ours, name) for name in names})

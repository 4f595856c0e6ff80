"""Builds Scull's C library and installs it under a prefix.

With it come the C and C++ headers, a pkg-config file and a CMake package. DESTDIR is honoured.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
# By the built file's ending: its name, and its place under the prefix.
LIBRARIES = {
    ".so": ("libscull_c.so", "lib/libscull_c.so.0"),
    ".dylib": ("libscull_c.dylib", "lib/libscull_c.0.dylib"),
    ".dll": ("scull_c.dll", "bin/scull_c.dll"),
}
# Paddle has these too, and each stands for one of Scull's.
ALIASES = {
    "pd_inference_api": "pd_common pd_config pd_predictor pd_tensor pd_types pd_utils",
    "paddle_inference_api": "paddle_api paddle_pass_builder",
}
PKG_CONFIG = """prefix={prefix}
libdir=${{prefix}}/lib
includedir=${{prefix}}/include/scull

Name: scull
Description: Paddle Inference's C and C++ interfaces, on the Scull runtime
Version: {version}
Cflags: -I${{includedir}}/paddle/include -I${{includedir}}
Libs: -L${{libdir}} -lscull_c
"""
CMAKE = """if(NOT TARGET Scull::scull)
  get_filename_component(_scull "${{CMAKE_CURRENT_LIST_DIR}}/../../.." ABSOLUTE)
  add_library(Scull::scull SHARED IMPORTED)
  set_target_properties(Scull::scull PROPERTIES
    IMPORTED_LOCATION "${{_scull}}/{library}"
    {link}
    INTERFACE_INCLUDE_DIRECTORIES
    "${{_scull}}/include/scull/paddle/include;${{_scull}}/include/scull")
  unset(_scull)
endif()
"""
CMAKE_VERSION = """set(PACKAGE_VERSION "{version}")
if(NOT PACKAGE_FIND_VERSION VERSION_GREATER PACKAGE_VERSION)
  set(PACKAGE_VERSION_COMPATIBLE TRUE)
endif()
if(PACKAGE_FIND_VERSION VERSION_EQUAL PACKAGE_VERSION)
  set(PACKAGE_VERSION_EXACT TRUE)
endif()
"""


def place(path: Path, content: bytes | str, mode: int = 0o644) -> None:
    """A program that has the old file open keeps it whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    path.chmod(mode)


def build() -> Path:
    cargo = shutil.which("cargo") or "cargo"
    command = [cargo, "build", "--release", "--locked", "-p", "scull-capi"]
    subprocess.run(command, cwd=REPOSITORY, check=True)
    ending = {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
    return (
        REPOSITORY / os.environ.get("CARGO_TARGET_DIR", "target") / "release" / LIBRARIES[ending][0]
    )


def install(library: Path, prefix: Path, root: Path) -> None:
    name, installed = LIBRARIES.get(library.suffix, LIBRARIES[".so"])
    place(root / installed, library.read_bytes(), 0o755)
    if library.suffix == ".dll":
        # Microsoft's linker and GNU's name an import library differently.
        names = {"scull_c.dll.lib": "scull_c.lib", "libscull_c.dll.a": "libscull_c.dll.a"}
        built = next((own for own in names if library.with_name(own).exists()), "scull_c.dll.lib")
        place(root / "lib" / names[built], library.with_name(built).read_bytes())
        link = f'IMPORTED_IMPLIB "${{_scull}}/lib/{names[built]}"'
    else:
        (root / "lib" / name).unlink(missing_ok=True)
        (root / "lib" / name).symlink_to(Path(installed).name)
        search = "@rpath/" if library.suffix == ".dylib" else ""
        link = f'IMPORTED_SONAME "{search}{Path(installed).name}"'
    # Programs name the headers bare or as paddle/include/NAME. A real Paddle's stay apart.
    headers = root / "include/scull/paddle/include"
    for header in (REPOSITORY / "crates/scull-capi/include").glob("*.h"):
        place(headers / header.name, header.read_bytes())
    for header_name, aliases in ALIASES.items():
        for alias in aliases.split():
            place(headers / f"{alias}.h", f'#include "{header_name}.h"\n')
    version = re.findall(r'^version = "(.*)"', (REPOSITORY / "Cargo.toml").read_text(), re.M)[0]
    escaped = prefix.as_posix().replace(" ", "\\ ")
    place(root / "lib/pkgconfig/scull.pc", PKG_CONFIG.format(prefix=escaped, version=version))
    place(root / "lib/cmake/Scull/ScullConfig.cmake", CMAKE.format(library=installed, link=link))
    place(root / "lib/cmake/Scull/ScullConfigVersion.cmake", CMAKE_VERSION.format(version=version))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--library", type=Path, help="one that is built already, for any system")
    parser.add_argument("prefix")
    arguments = parser.parse_args()
    if not arguments.prefix:
        parser.error("the prefix is empty")
    prefix, staging = Path(arguments.prefix).absolute(), os.environ.get("DESTDIR")
    root = Path(staging, prefix.relative_to(prefix.anchor)) if staging else prefix
    try:
        install(arguments.library or build(), prefix, root)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"error: {error}")
    print(f"Installed in {root}. Add {prefix}/lib/pkgconfig to PKG_CONFIG_PATH,")
    print(f"or {prefix} to CMAKE_PREFIX_PATH, if your build does not find it.")


if __name__ == "__main__":
    main()

"""Imports from archives in memory, since a job has no files."""

import importlib.util
import io
import os
import zipfile
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.resources.abc import Traversable, TraversableResources
from types import ModuleType

# An empty file that stands for a native module or package, which was left out.
NATIVE = ".native"
# Of the standard library: what needs a screen, a terminal, processes or tools that a job lacks.
_LEFT_OUT = {
    "_pyrepl",
    "curses",
    "ensurepip",
    "idlelib",
    "pydoc_data",
    "site-packages",
    "test",
    "tkinter",
    "turtledemo",
    "venv",
}


def pack_standard_library() -> bytes:
    """For the build, while its files are there."""
    root, packed = os.path.dirname(importlib.__path__[0]), io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for folder, folders, files in os.walk(root):
            folders[:] = [name for name in folders if name not in _LEFT_OUT]
            for path in (os.path.join(folder, name) for name in files if name.endswith(".py")):
                with open(path, "rb") as file:
                    archive.writestr(zipfile.ZipInfo(os.path.relpath(path, root)), file.read(), zipfile.ZIP_DEFLATED)
    return packed.getvalue()


class Importer:
    """A finder and loader for one zip archive."""

    def __init__(self, packed: bytes) -> None:
        self.archive = zipfile.ZipFile(io.BytesIO(packed))
        self._files = set(self.archive.namelist())
        self._folders = {name[:at] for name in self._files for at, letter in enumerate(name) if letter == "/"}
        self.native_wanted: str | None = None

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        stem = name.replace(".", "/")
        file = next((file for file in (f"{stem}/__init__.py", f"{stem}.py") if file in self._files), None)
        if file is None and stem + NATIVE in self._files:
            self.native_wanted = name
            raise ImportError(f"`{name}` is native code, which a job cannot run; use a pure-Python package", name=name)
        if file is None and stem not in self._folders:
            return None
        spec = ModuleSpec(name, self, origin=file, is_package=file != f"{stem}.py")  # type: ignore[arg-type]
        spec.has_location = file is not None
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if file := getattr(module, "__file__", None):
            exec(compile(self.archive.read(file), file, "exec", dont_inherit=True), module.__dict__)

    def get_data(self, path: str) -> bytes:
        if path not in self._files:
            raise FileNotFoundError(path)
        return self.archive.read(path)

    def get_resource_reader(self, name: str) -> TraversableResources:
        return _Resources(zipfile.Path(self.archive, name.replace(".", "/") + "/"))

    def lines(self, file: str) -> list[str]:
        return importlib.util.decode_source(self.archive.read(file)).splitlines(True) if file in self._files else []


class _Resources(TraversableResources):
    def __init__(self, folder: zipfile.Path) -> None:
        self._folder = folder

    def files(self) -> Traversable:
        return self._folder

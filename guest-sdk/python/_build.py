"""Makes a module of a Python file: one interpreter, which is built once, and then the file with what it imports.

`wasmgrid run` runs this file by itself, so it imports only the standard library.
"""

import ast
import fcntl
import hashlib
import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

TOOL, TOOL_VERSION = "componentize-py", "0.25.1"
SECTION_NAME = b"wasmgrid-script"
NATIVE_SUFFIXES = (".so", ".pyd", ".dylib")
SOURCE_BYTES_MAX = 64 << 20
# Native code in a package smaller than this is often only a faster twin of its Python, so the rest is tried.
MIXED_PACKAGE_BYTES_MAX = 1 << 20


class BuildError(Exception):
    """Its message names the cause and the fix."""


def build(file: Path) -> bytes:
    script, interpreter = _script(file), _interpreter()
    body = bytes([len(SECTION_NAME)]) + SECTION_NAME + hashlib.sha256(interpreter).digest() + script
    length = bytes(len(body) >> shift & 0x7F | (0x80 if shift < 28 else 0) for shift in range(0, 35, 7))
    return interpreter + b"\0" + length + body


def _script(file: Path) -> bytes:
    """A zip archive, the same for the same sources, whose comment names the module to import."""
    name = file.stem.replace(".", "_")
    try:
        files = _gather(file, name)
    except (OSError, SyntaxError, ValueError) as error:
        place = f"{error.filename}, line {error.lineno}: {error.msg}" if isinstance(error, SyntaxError) else error
        raise BuildError(f"cannot read {file}: {place}") from None
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.comment = name.encode()
        for path, data in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(path), data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _gather(file: Path, name: str) -> dict[str, bytes]:
    """The file, what it imports from beside it, and the installed packages that those need."""
    files, seen = {f"{name}.py": file.read_bytes()}, {name, "wasmgrid"}
    wanted = list(_imports(files[f"{name}.py"], file.name))
    installed = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    while wanted:
        if (name := wanted.pop()) in seen or name in sys.stdlib_module_names:
            continue
        seen.add(name)
        spec = PathFinder.find_spec(name, [str(file.parent), *installed])
        if spec is None:
            continue
        places = [Path(place) for place in spec.submodule_search_locations or [spec.origin or ""]]
        is_own = all(place.parent.resolve() == file.parent.resolve() for place in places)
        found = _package(name, places, is_own)
        files |= found
        if sum(map(len, files.values())) > SOURCE_BYTES_MAX:
            raise BuildError(f"with `{name}`, {file} and its imports pass {SOURCE_BYTES_MAX >> 20} MiB; import less")
        if is_own:
            wanted += (it for path, data in found.items() if path.endswith(".py") for it in _imports(data, path))
        elif f"{name}.native" not in found:
            wanted += _needs(name)
    return files


def _imports(source: bytes, path: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(source, path)):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _package(name: str, places: list[Path], is_own: bool) -> dict[str, bytes]:
    """Its files, with an empty `.native` one for what is left out. Of the user's own folders, only code travels."""
    paths = {
        path.relative_to(place.parent).as_posix(): path
        for place in places
        for path in (place.rglob("*") if place.is_dir() else [place])
        if path.is_file() and path.suffix not in (".pyc", ".pyi")
    }
    native = {path for path in paths if path.endswith(NATIVE_SUFFIXES)}
    kept = {
        inner: path for inner, path in paths.items() if inner not in native and (path.suffix == ".py" or not is_own)
    }
    if native and not is_own and sum(path.stat().st_size for path in kept.values()) > MIXED_PACKAGE_BYTES_MAX:
        return {f"{name}.native": b""}
    marks = {re.sub(r"\.[^/]*$", ".native", path): b"" for path in native}
    return marks | {inner: path.read_bytes() for inner, path in kept.items()}


def _needs(name: str) -> list[str]:
    """The modules of the distributions that the one with this module requires, without its extras."""

    def plain(text: str) -> str:
        return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", text)[0]).lower()

    owners = metadata.packages_distributions()
    lines = [line for owner in owners.get(name, []) for line in metadata.requires(owner) or []]
    required = {plain(line) for line in lines if "extra" not in line.partition(";")[2]}
    return [module for module, its in owners.items() if required.intersection(map(plain, its))]


def _interpreter() -> bytes:
    library = Path(__file__).parent
    sources = sorted([*library.rglob("*.py"), *library.glob("*.wit")])
    key = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "wasmgrid" / "python"
    cache.mkdir(parents=True, exist_ok=True)
    built = cache / f"interpreter-{key}.wasm"
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            python = _python_with_tool(cache)
            print("Building the Python interpreter for jobs, this once.", file=sys.stderr)
            with tempfile.TemporaryDirectory(dir=cache) as folder:
                _componentize(python, library, Path(folder)).replace(built)
    return built.read_bytes()


def _componentize(python: str, library: Path, folder: Path) -> Path:
    shutil.copytree(library, folder / "wasmgrid" / "guest", ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "wasmgrid" / "__init__.py").write_text("from .guest.errors import *\n")
    (folder / "wasmgrid_app.py").write_text("from wasmgrid.guest._sandbox.component import Jobs, Startup\n")
    tool = [python, "-c", "import componentize_py; componentize_py.script()"]
    world = ["--quiet", "--wit-path", "wasmgrid/guest/wasmgrid.wit", "--world", "interpreter"]
    _run([*tool, *world, "componentize", "wasmgrid_app", "--output", "built.wasm"], folder, f"{TOOL} failed")
    return folder / "built.wasm"


def _python_with_tool(cache: Path) -> str:
    if any(found.version == TOOL_VERSION for found in metadata.distributions(name=TOOL)):
        return sys.executable
    home = cache / f"{TOOL}-{TOOL_VERSION}"
    python = str(home / "bin" / "python")
    if not (home / "installed").exists():
        print(f"Installing {TOOL} {TOOL_VERSION} in {home}.", file=sys.stderr)
        fix = f"cannot install {TOOL}; run `pip install {TOOL}=={TOOL_VERSION}`"
        _run([sys.executable, "-m", "venv", "--clear", str(home)], cache, fix)
        _run([python, "-m", "pip", "install", "--disable-pip-version-check", f"{TOOL}=={TOOL_VERSION}"], cache, fix)
        (home / "installed").touch()
    return python


def _run(command: list[str], folder: Path, failure: str) -> None:
    done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False)
    if done.returncode:
        raise BuildError(f"{failure}:\n{(done.stderr or done.stdout).partition('Stack backtrace')[0].strip()}")


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(build(Path(sys.argv[1])))
    except (BuildError, OSError) as error:
        sys.exit(str(error))

"""The version of a module: its package's release if it is installed, else a hash of it and of all that it imports."""

import ast
import hashlib
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import machinery, metadata, util
from pathlib import Path

# The packages that every run uses, by the name of their module.
PACKAGES = {
    "sb3_ac_family": "sb3-ac-family",
    "stable_baselines3": "stable-baselines3",
    "sb3_contrib": "sb3-contrib",
    "rl_zoo3": "rl-zoo3",
    "torch": "torch",
    "gymnasium": "gymnasium",
    "numpy": "numpy",
}
INSTALL_FOLDERS = {"site-packages", "dist-packages"}
_distributions = cache(metadata.packages_distributions)


def digest(content: str | bytes) -> str:
    """A short hash."""
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()[:12]


def releases(versions: Mapping[str, str]) -> dict[str, str]:
    """The packages' versions without a build such as `+cpu`, which differs between the machines of a cluster."""
    return {name: version.partition("+")[0] for name, version in versions.items() if name != "python"}


def installed_releases() -> dict[str, str]:
    """The releases of `PACKAGES` on this machine."""
    return releases({name: metadata.version(name) for name in PACKAGES.values()})


def versions_here(planned: Iterable[str]) -> dict[str, str]:
    """The versions on this machine of `PACKAGES`, and of the other packages among the names of a run's code."""
    found = {}
    for name in [*PACKAGES.values(), *planned]:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def is_library(module: str) -> bool:
    """Whether `module` is part of Python, of `PACKAGES` or of another installed package."""
    path = _locate(module)
    return module.partition(".")[0] in PACKAGES or path is None or bool(INSTALL_FOLDERS & set(path.parts))


def trace(modules: Iterable[str]) -> tuple[dict[str, str], dict[str, str]]:
    """The release of each installed package that `modules` reach, and the hash of each module that may be edited."""
    installed: set[str] = set()
    editable: dict[str, str] = {}
    waiting, seen = set(modules), {"", "__main__"}
    while waiting := waiting - seen:
        seen.add(name := waiting.pop())
        waiting.add(name.rpartition(".")[0])  # Importing a module also runs its package's `__init__.py`.
        package = name.partition(".")[0]
        if (path := _locate(name)) is None:
            continue
        if INSTALL_FOLDERS & set(path.parts) and (owners := _owners(package)):
            installed.update(owners)
        else:
            editable[name], imported = _read(name, path.name, path.read_bytes())
            waiting |= imported
    return {owner: _release(owner) for owner in sorted(installed)}, editable


def refuse_other_sources(planned: Mapping[str, str]) -> None:
    """Stop a run that would be stored under the version of other code than it ran."""
    for name, expected in planned.items():
        _check_source(name, expected)


@cache  # A process goes on with the module that it has imported, whatever happens to the file.
def _check_source(name: str, expected: str) -> None:
    if (path := _locate(name)) is not None and _read(name, path.name, path.read_bytes())[0] != expected:
        raise RuntimeError(
            f"{path} is not the {name} that the comparison was planned with: it was edited since, "
            "or this worker has another copy. Give every machine the same code, and repeat the command."
        )


def _owners(package: str) -> list[str]:
    # `PACKAGES` is asked first, since the general look-up is slow: it lists the files of every installed package.
    return [PACKAGES[package]] if package in PACKAGES else list(_distributions().get(package, []))


def _release(owner: str) -> str:
    distribution = metadata.distribution(owner)
    version = distribution.version.partition("+")[0]
    if distribution.read_text("direct_url.json") is None:
        return version
    # Installed from a folder or a repository, where the code changes and the version stays.
    records = (distribution.read_text("RECORD") or "").splitlines()
    return f"{version} #{digest(str(sorted(line for line in records if '.py,' in line)))}"


def _locate(name: str) -> Path | None:
    """The file of a module outside the standard library, found without importing anything."""
    package, *rest = name.split(".")
    try:
        spec = None if package in sys.stdlib_module_names else util.find_spec(package)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    if not rest:
        paths = [Path(spec.origin)] if spec.origin else []
    else:
        stems = [Path(folder, *rest) for folder in spec.submodule_search_locations or []]
        paths = [Path(f"{stem}{end}") for stem in stems for end in ("/__init__.py", *machinery.all_suffixes())]
    return next((path for path in paths if path.is_file()), None)


@cache
def _read(name: str, file_name: str, content: bytes) -> tuple[str, frozenset[str]]:
    """A module's hash, which comments and layout do not change, and the modules that it may import."""
    try:
        tree = ast.parse(content)
    except (SyntaxError, ValueError):  # Compiled code.
        return digest(content), frozenset()
    package = name if file_name == "__init__.py" else name.rpartition(".")[0]
    return digest(ast.dump(tree)), frozenset(imports(tree, package))


def imports(tree: ast.Module, package: str) -> Iterator[str]:
    """The modules that the `import` statements of some code in `package` may name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                parent = util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{parent}.{alias.name}" for alias in node.names)  # Each may be a module.

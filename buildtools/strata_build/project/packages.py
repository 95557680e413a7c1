"""The Python package that a pyproject.toml describes, from which its kernels take their name, version and layout."""

import contextlib
import functools
import importlib.metadata
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from packaging.licenses import canonicalize_license_expression
from packaging.utils import InvalidName, canonicalize_name
from packaging.version import InvalidVersion, Version

from strata_build.errors import InputError
from strata_build.project.files import table_at
from strata_kernels.format.signature import Json

# Where each build backend is told the folder that holds the packages, and where it is told the packages themselves.
_ROOTS = (
    "setuptools.package-dir.",
    "setuptools.packages.find.where",
    "hatch.build.sources",
    "hatch.build.targets.wheel.sources",
    "pdm.build.package-dir",
    "maturin.python-source",
    "uv.build-backend.module-root",
)
_PACKAGES = ("hatch.build.packages", "hatch.build.targets.wheel.packages", "scikit-build.wheel.packages")
_NOT_SHIPPED = ("test", "tests", "testing", "doc", "docs", "examples", "benchmark", "benchmarks", "scripts", "tools")


class PythonPackage:
    """What the file leaves dynamic is asked of its build backend, which takes seconds, and so only when needed."""

    def __init__(self, file: Path, document: Json) -> None:
        self._file = file
        self.document = document
        self._stated = table_at(document, "tool.poetry") | table_at(document, "project")

    @property
    def states_name(self) -> bool:
        return isinstance(self._stated.get("name"), str)

    @functools.cached_property
    def name(self) -> str:
        written = self._stated["name"] if self.states_name else self._ask_backend("name")
        try:
            return canonicalize_name(written, validate=True)
        except InvalidName:
            raise InputError(
                f"{self._file}: the package's name, {written!r}, is not valid. Use ASCII letters and digits, with "
                "hyphens, dots or underscores between them."
            ) from None

    @functools.cached_property
    def version(self) -> str:
        project = table_at(self.document, "project")  # Poetry's own table may hold a placeholder
        written = project["version"] if "version" in project else self._ask_backend("version")
        with contextlib.suppress(InvalidVersion):
            if isinstance(written, str):
                return str(Version(written))
        raise InputError(
            f'{self._file}: project.version: {written!r} is not a version. Write it as "1.2.0", in quotes.'
        )

    @property
    def license(self) -> str | None:
        """As an SPDX expression. The older forms of this field may hold any text."""
        written = self._stated.get("license")
        text = written.get("text") if isinstance(written, dict) else written
        try:
            return canonicalize_license_expression(text) if isinstance(text, str) else None
        except ValueError as error:
            if isinstance(table_at(self.document, "project").get("license"), str):
                raise InputError(f"{self._file}: project.license: {error}. Give an SPDX expression.") from None
            return None

    @property
    def extras(self) -> Json | None:
        """None unless the file lists them."""
        project = table_at(self.document, "project")
        is_listed = project and "optional-dependencies" not in project.get("dynamic", ())
        return table_at(project, "optional-dependencies") if is_listed else None

    @functools.cached_property
    def roots(self) -> list[Path]:
        """The folders that hold its top-level modules."""
        folder = self._file.parent
        named = [text for key in _ROOTS for text in self._tool_texts(key)]
        named += [str(Path(text).parent) for key in _PACKAGES for text in self._tool_texts(key)]
        named += [each.get("from", "") for each in self._stated.get("packages", ()) if isinstance(each, dict)]
        for module, path in table_at(self.document, "tool.setuptools.package-dir").items():
            if isinstance(path, str) and Path(path).name == module:
                named.append(str(Path(path).parent))
        usual = [name for name in ("src", "python") if any(_modules_in(folder / name))]
        found = [folder / name for name in named or usual[:1] if (folder / name).is_dir()]
        return list(dict.fromkeys(found)) or [folder]

    @property
    def modules(self) -> list[str]:
        """Its top-level ones. Where they lie beside the file, so may scripts and tests."""
        own = self.name.replace("-", "_")
        found = []
        for root in self.roots:
            names = list(_modules_in(root))
            if root == self._file.parent:
                packages = [name for name in names if (root / name / "__init__.py").is_file()]
                names = [name for name in names if name.lower() == own] or packages
            found += [name for name in names if is_shipped(name)]
        return found

    @property
    def import_paths(self) -> list[Path]:
        """None where the installed package has compiled modules, since the sources cannot be imported without them."""
        try:
            installed = importlib.metadata.files(self.name) or ()
        except importlib.metadata.PackageNotFoundError:
            installed = ()
        compiled = (file for file in installed if file.suffix == ".so" and file.parts[0] in self.modules)
        if any(not any((root / file).exists() for root in self.roots) for file in compiled):
            return []
        return [root for root in self.roots if root != self._file.parent]

    def _tool_texts(self, key: str) -> list[str]:
        table, _, name = f"tool.{key}".rpartition(".")
        written = table_at(self.document, table).get(name, [])
        return [each for each in ([written] if isinstance(written, str) else written) if isinstance(each, str)]

    def _ask_backend(self, field: str) -> str:
        import build

        if not (self._stated or "build-system" in self.document or self._file.with_name("setup.py").exists()):
            raise InputError(f"{self._file} describes no package. Set `{field}` under [tool.strata.cache].")
        try:
            return self._metadata[field]
        except (
            build.BuildException,
            build.BuildBackendException,
            build.FailedProcessError,
            subprocess.CalledProcessError,
        ) as error:
            failure = getattr(error, "exception", error)
            said = [line for line in _output_of(failure).splitlines() if line.strip()] or [str(error)]
            raise InputError(
                f"{self._file}: the package's {field} is dynamic, and its build backend could not tell it:\n  "
                + "\n  ".join(said[-6:])
                + f"\nFix that, or set `{field}` under [tool.strata.cache]."
            ) from None

    @functools.cached_property
    def _metadata(self) -> dict[str, str]:
        """In this environment if it has what the backend needs, and otherwise in a new one, as pip would."""
        import build.env

        with contextlib.ExitStack() as stack:
            builder = build.ProjectBuilder(self._file.parent, runner=_run_quietly)
            if any(any(build.check_dependency(each)) for each in builder.build_system_requires):
                env = stack.enter_context(build.env.DefaultIsolatedEnv())
                builder = build.ProjectBuilder.from_isolated_env(env, self._file.parent, runner=_run_quietly)
                env.install(builder.build_system_requires)
            folder = builder.metadata_path(stack.enter_context(tempfile.TemporaryDirectory(prefix="strata-")))
            found = importlib.metadata.Distribution.at(folder)
            return {"name": found.name, "version": found.version}


def is_shipped(module: str) -> bool:
    return module.isidentifier() and module not in _NOT_SHIPPED


def _modules_in(folder: Path) -> Iterator[str]:
    for path in sorted(folder.iterdir()) if folder.is_dir() else ():
        is_module = path.suffix == ".py" or (path.is_dir() and not path.suffix and any(path.glob("*.py")))
        if is_module and path.stem.isidentifier() and not path.stem.startswith("__"):
            yield path.stem


def _run_quietly(cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None) -> None:
    env = {**os.environ, **(extra_environ or {})}
    subprocess.run(cmd, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=True)


def _output_of(failure: Any) -> str:
    said = getattr(failure, "stderr", None) or getattr(failure, "stdout", None) or b""
    return said.decode(errors="replace") if isinstance(said, bytes) else str(said)

"""The extras by which a library installs its kernels, as in `mylib[sm75]`."""

from collections.abc import Iterable, Iterator

from packaging.requirements import InvalidRequirement, Requirement

from strata_build.project.model import Project
from strata_kernels.runtime.discovery import canonical_name
from strata_matrix import Arch

# The main wheel's extra that pins the library. The library's own file then needs no version, which may be dynamic.
SAME_VERSION = "same-version"


def library_extras(name: str, archs: Iterable[Arch]) -> dict[str, str]:
    """`name` is the main wheel's."""
    return {arch.name: f"{name}[{arch},{SAME_VERSION}]" for arch in archs}


def extras_without_wheels(project: Project) -> Iterator[str]:
    """pip only warns of an extra that a wheel lacks, so each of these would seem to install and bring no kernels."""
    published = {"all", SAME_VERSION, *(name for cell in project.cells for name in (cell.name, cell.arch.name))}
    for extra, listed in ((project.package and project.package.extras) or {}).items():
        for requirement in _requirements(listed):
            absent = sorted(set(map(canonical_name, requirement.extras)) - published)
            if canonical_name(requirement.name) == project.name and absent:
                yield (
                    f"{project.file}: the extra {extra} asks for {project.name}[{absent[0]}], which the project does "
                    "not publish. Remove that extra, or add its arch to tool.strata.cache.archs."
                )


def _requirements(listed: object) -> Iterator[Requirement]:
    for text in listed if isinstance(listed, list) else ():
        try:
            yield Requirement(str(text))
        except InvalidRequirement:
            continue  # it is for the package's own backend to refuse

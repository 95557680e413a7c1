"""Checks a cache's files against its manifest and its arch's limits: the evidence level "inspected"."""

import os

from strata_kernels.binary.reader import why_wrong_target
from strata_kernels.errors import CacheError
from strata_kernels.format.entries import Library, Variant
from strata_kernels.format.manifest import FILE_NAME, Manifest
from strata_kernels.lowering.gates import why_too_large
from strata_kernels.runtime.kinds import kind_named
from strata_matrix import Target


def find_problems(folder: str | os.PathLike[str]) -> list[CacheError]:
    try:
        manifest = Manifest(folder)
        manifest.kernels(), manifest.left_out()
        images: list[Variant | Library] = [*manifest.variants()]
        images += [library for library in manifest.libraries() if not library.left_out]
        graphs = [row for row in manifest.inductor() if row.file]
        for row in graphs:
            manifest.read(row.file, row.sha256)
    except CacheError as error:
        return [error]
    problems = [problem for image in images for problem in _inspect_image(manifest, image)]
    listed = {FILE_NAME, *(row.file for row in graphs), *(file for image in images for file, _, _ in _files(image))}
    for parent, _, names in os.walk(manifest.folder):
        found = (
            os.path.relpath(os.path.join(parent, name), manifest.folder).replace(os.sep, "/") for name in sorted(names)
        )
        problems += [CacheError(f"{file} is not in the manifest") for file in found if file not in listed]
    return problems


def _files(image: Variant | Library) -> list[tuple[str, str, set[str]]]:
    if isinstance(image, Library):
        has_both = image.registers and not kind_named(image.kind).is_as_given
        own = image.file, image.sha256, {"cubin", "ptx"} if has_both else set()
        return [own, *((file, sha256, set()) for file, sha256 in image.attached)]
    return [(image.cubin, image.sha256, {"cubin"}), (image.ptx, image.ptx_sha256, {"ptx"})]


def _inspect_image(manifest: Manifest, image: Variant | Library) -> list[CacheError]:
    arch = manifest.cell.arch
    problems = []
    target = Target.parse(image.target)
    if target.why_not(arch.number, ptx=True) if kind_named(image.kind).is_as_given else target.number != arch.number:
        problems.append(CacheError(f"{image.label} is for {image.target}, in the wheel for {arch}"))
    if isinstance(image, Variant):
        excess = why_too_large(
            arch,
            shared=image.shared + image.static_shared,
            threads=image.threads,
            registers=image.registers,
            columns=image.tensor_memory,
        )
    else:
        excess = why_too_large(arch, shared=image.static_shared)
    if excess:
        problems.append(CacheError(f"{image.label} {excess}"))
    for file, sha256, kinds in _files(image):
        try:
            manifest.read(file, sha256)
        except CacheError as error:
            problems.append(error)
            continue
        # A library of host code alone has no image to check.
        if kinds and (wrong := why_wrong_target(os.path.join(manifest.folder, file), image.target, kinds)):
            problems.append(CacheError(f"{file} {wrong}"))
    return problems

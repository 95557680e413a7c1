"""What made a wheel, as its toolchain.json records it: each release, and the hash of its lock."""

from strata_build.toolchains import HostCompiler, LockedPython, cuda_toolchain
from strata_kernels import __version__
from strata_matrix import CURRENT_TRITON, Cell, Platform

TOOLCHAIN_FILE = "toolchain.json"  # in a wheel's .dist-info folder


def packaging_toolchain(platform: Platform) -> dict[str, str]:
    python = LockedPython(platform).component
    return {
        "strata-kernels": __version__,
        "python": f"{python.version_of('python')} ({python.identity})",
        "setuptools": python.version_of("setuptools"),
    }


def host_toolchain(platform: Platform) -> dict[str, str]:
    host = HostCompiler(platform)
    return packaging_toolchain(platform) | {"host": f"gcc {host.version} ({host.component.identity})"}


def cell_toolchain(cell: Cell) -> dict[str, str]:
    """Each variant names the Triton that built it."""
    cuda, python = cuda_toolchain(cell), LockedPython(cell.platform)
    tritons = [python.triton(version) for version in (cell.arch.matmul_triton, CURRENT_TRITON) if version]
    return host_toolchain(cell.platform) | {
        "cuda": f"{cuda.release} ({cuda.identity})",
        "triton": ", ".join(
            f"{each.packages[0]['requirement'].partition('==')[2]} ({each.identity})" for each in tritons
        ),
    }

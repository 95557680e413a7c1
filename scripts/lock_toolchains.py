"""Solve each toolchain afresh and rewrite its lock. Run it to move to a new compiler release."""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import rattler

from strata_matrix import BUILD_PLATFORM, CUDAS, LOCKED_PYTHONS, LOCKED_TORCHES, LOCKED_TRITONS, Platform
from strata_matrix.arch_list import parse_platforms

LOCKS = Path(__file__).parents[1] / "matrix/strata_matrix/locks"
PYTHON = "3.12"
OTHER_PYTHONS = ("3.11", "3.13", "3.14")  # a pinned Triton runs in the project's own
NEVER_BUILT = {("3.2", "3.14")}
GLIBC = "2.28"
OLDEST_LIBSTDCXX = "7.5.0"  # the newest whose symbol versions all fit manylinux_2_28
LIBRARIES = {name: f"lib{name}-dev" for name in ("cublas", "curand", "cusparse", "cusolver", "cufft")}
LIBRARIES["nvrtc"] = "cuda-nvrtc-dev"
HEADERS = [*LIBRARIES.values(), "cuda-nvtx-dev", "cuda-profiler-api"]

# CUDA 12.9 takes no later gcc than 14.
CROSS_COMPILERS = {
    "linux-aarch64": ["gxx_impl_linux-aarch64=14", f"sysroot_linux-aarch64={GLIBC}"],
    "windows-x86_64": ["gcc_impl_win-64=15"],
}
EMULATORS = {"linux-aarch64": ["qemu-execve-aarch64"]}  # conda-forge has no Wine
Solvers = dict[str, Callable[[Platform], list[dict[str, str]]]]


def conda_specs(platform: Platform) -> dict[str, list[str]]:
    specs = {
        "host": [f"gxx_impl_{platform.conda_subdir}=13", f"sysroot_{platform.conda_subdir}={GLIBC}"],
        "python": [f"python={PYTHON}", "pip", "setuptools"],
        "actionlint": ["actionlint", "shellcheck"],
    }
    for cuda in CUDAS:
        pin = f"cuda-version={cuda.version}"
        specs[f"cuda-{cuda.version}"] = [pin, "cuda-nvcc-impl", "cuda-cudart-dev", "cuda-cuobjdump", "cuda-nvdisasm"]
        specs |= {f"{name}-{cuda.version}": [pin, package] for name, package in LIBRARIES.items()}
        specs[f"driver-{cuda.version}"] = [pin, f"cuda-driver-dev_{platform.conda_subdir}"]
    return specs


def solve_conda(specs: list[str], platform: Platform) -> list[dict[str, str]]:
    system = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
        for name, version in {"__glibc": GLIBC, "__linux": "4.18", "__unix": "0", "__win": "10"}.items()
        if (name == "__win") == platform.is_windows
    ]
    subdirs = [rattler.Subdir(platform.conda_subdir), rattler.Subdir("noarch")]
    records = asyncio.run(rattler.solve(["conda-forge"], specs, platforms=subdirs, virtual_packages=system))
    return [pin_of(record) for record in sorted(records, key=lambda record: record.name.normalized)]


def pin_of(record: rattler.RepoDataRecord) -> dict[str, str]:
    return {"file": f"{record.subdir}/{record.file_name}", "sha256": (record.sha256 or b"").hex()}


def solve_alone(specs: list[str], platform: Platform) -> list[dict[str, str]]:
    """These packages without what they depend on: headers, or a tool that needs nothing."""
    names = {spec.partition("=")[0] for spec in specs} - {"cuda-version"}
    return [pin for pin in solve_conda(specs, platform) if Path(pin["file"]).name.rsplit("-", 2)[0] in names]


def solve_wheel(requirement: str, python: str, platform: Platform) -> list[dict[str, str]]:
    tags = [platform.wheel_tag.replace("2_28", glibc) for glibc in ("2_28", "2_17", "2_12")]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pip", "install", "--quiet", "--dry-run", "--no-deps", "--report", "-"]
        command += ["--only-binary=:all:", "--target", folder, "--python-version", python]
        command += [*(f"--platform={tag}" for tag in tags), requirement]
        (wheel,) = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["install"]
    digest = wheel["download_info"]["archive_info"]["hashes"]["sha256"]
    exact = requirement if "===" in requirement else "{name}=={version}".format_map(wheel["metadata"])
    pin = {"requirement": exact, "sha256": digest}
    return [pin if python == PYTHON else pin | {"python": python}]


def cross_solvers(platform: Platform) -> Solvers:
    """Tools that run on the build machine, the oldest Python's headers, and that Python for the tests to emulate."""
    solvers: Solvers = {
        "host": lambda _: solve_conda(CROSS_COMPILERS[platform.name], BUILD_PLATFORM),
        f"python-headers-{LOCKED_PYTHONS[0]}": partial(solve_alone, [f"python={LOCKED_PYTHONS[0]}"]),
        "python": partial(
            solve_conda, [f"python={LOCKED_PYTHONS[0]}", *(["libstdcxx"] if not platform.is_windows else [])]
        ),
    }
    if emulator := EMULATORS.get(platform.name):
        solvers["emulator"] = lambda _: solve_conda(emulator, BUILD_PLATFORM)
    return solvers


def solvers_for(platform: Platform) -> Solvers:
    if platform != BUILD_PLATFORM:
        return cross_solvers(platform)
    alone = {f"headers-{cuda.version}": [f"cuda-version={cuda.version}", *HEADERS] for cuda in CUDAS}
    alone |= {f"python-headers-{python}": [f"python={python}"] for python in LOCKED_PYTHONS}
    alone["oldest-libstdcxx"] = [f"libstdcxx-ng={OLDEST_LIBSTDCXX}"]
    solvers = {name: partial(solve_conda, specs) for name, specs in conda_specs(platform).items()}
    solvers |= {name: partial(solve_alone, specs) for name, specs in alone.items()}
    # NVIDIA's own wheels have each assembler months before conda-forge does.
    # They are small too, and all that a Triton kernel needs of CUDA.
    for ptxas in (cuda.ptxas for cuda in CUDAS):
        wheel = "nvidia-cuda-nvcc-cu12" if ptxas.major == 12 else "nvidia-cuda-nvcc"
        solvers[f"ptxas-{ptxas}"] = partial(solve_wheel, f"{wheel}=={ptxas}.*", PYTHON)
    # With three signs, a build such as 2.13.0+cpu does not match.
    solvers |= {f"torch-{each}": partial(solve_wheel, f"torch==={each}", PYTHON) for each in LOCKED_TORCHES}
    for version in LOCKED_TRITONS:
        solvers[f"triton-{version}"] = partial(solve_wheel, f"triton=={version}.*", PYTHON)
        for python in OTHER_PYTHONS:
            if (version, python) not in NEVER_BUILT:
                solvers[f"triton-{version}-python{python}"] = partial(solve_wheel, f"triton=={version}.*", python)
    return dict(solvers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="COMPONENT", help="solve only these, and keep the other pins")
    parser.add_argument("--platform", type=parse_platforms, default="all", metavar="LIST", help="default: all")
    args = parser.parse_args()
    names = args.names
    for platform in args.platform:
        file = LOCKS / f"{platform.name}.json"
        solvers = solvers_for(platform)
        if platform == args.platform[0] and (unknown := [name for name in names if name not in solvers]):
            parser.error(f"{platform} has no component {unknown[0]}. Choose from: {', '.join(solvers)}")
        locks = json.loads(file.read_bytes()) if names else {}
        locks = {name: packages for name, packages in locks.items() if name in solvers}
        locks |= {name: solvers[name](platform) for name in names or solvers if name in solvers}
        blocks = [
            f'  "{name}": [\n' + ",\n".join(f"    {json.dumps(package)}" for package in packages) + "\n  ]"
            for name, packages in locks.items()
        ]
        file.write_text("{\n" + ",\n".join(blocks) + "\n}\n")


if __name__ == "__main__":
    main()

# /// script
# dependencies = ["nox>=2025.2.9"]
# ///
"""Sessions generated from the matrix. `nox --list` names them all."""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import nox

ROOT = Path(__file__).parent
SOURCES = [ROOT / folder for folder in ("matrix", "kernels", "buildtools")]
sys.path[:0] = map(str, SOURCES)

from strata_kernels import __version__  # noqa: E402
from strata_matrix import BUILD_PLATFORM, CELLS, KNOWN_RELEASES, LOCKED_TRITONS, PLATFORMS, Cell, Version, this_platform  # noqa: E402

PYPROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
BUILD_NEEDS = [*PYPROJECT["project"]["dependencies"], *PYPROJECT["project"]["optional-dependencies"]["build"]]
FROM_CHECKOUT = {"PYTHONPATH": ":".join(map(str, SOURCES))}
LIVE_TESTS = "tests/live/test_launches.py", "tests/live/test_features.py"
PYTEST = ("pytest", "--numprocesses=auto", "--dist=loadscope")
OLDEST_TRITON = Version.parse(KNOWN_RELEASES["triton"]["supported_from"])
DIST = ROOT / "dist"
RUNTIME_WHEELS = f"strata_kernels-{__version__}-*.whl"
NO_BYTECODE = "--no-compile"  # compiling every module takes longer than a session that imports a few of them once

nox.needs_version = ">=2025.2.9"
nox.options.sessions = ["lint", "tests"]


def strata_build(session: nox.Session, *arguments: str) -> None:
    session.run("python", "-m", "strata_build", *arguments, env=FROM_CHECKOUT)


def script(session: nox.Session, name: str, *arguments: str) -> None:
    session.run("python", f"scripts/{name}.py", *arguments, env=FROM_CHECKOUT)


def sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def build(session: nox.Session, cells: Sequence[Cell]) -> None:
    session.install(*BUILD_NEEDS)
    archs = ",".join(dict.fromkeys(cell.arch.name for cell in cells))
    cuda = ["--cuda", str(cells[0].cuda.major)] if len(cells) == 1 else []
    strata_build(session, "wheel", "--arch", archs, *cuda, "--out", str(DIST), *session.posargs)


def test(session: nox.Session, cells: Sequence[Cell]) -> None:
    """The environment is new and holds the wheels, so the checkout's sources play no part."""
    here = PLATFORMS[this_platform()]
    if not (served := [cell for cell in cells if here in cell.platforms]):
        session.error(f"{cells[0].arch.name} has no wheel for {here}. Test it on {cells[0].platforms[0]}.")
    cells = served
    names = ["strata_kernels", *(f"strata_kernels_{cell.name.replace('-', '_')}" for cell in cells)]
    patterns = [f"{name}-{__version__}-*{here.wheel_tag}*.whl" for name in names]
    wheels = [next(DIST.glob(pattern), None) for pattern in patterns]
    if None in wheels:
        session.error(
            f"dist/ has no {patterns[wheels.index(None)]}. Run: nox -s {session.name.replace('test', 'build')}"
        )
    session.install(NO_BYTECODE, "-r", "tests/kernels/requirements.txt", *map(str, wheels))
    for cell, wheel in zip(cells, filter(None, wheels[1:]), strict=True):
        evidence = DIST / "evidence" / f"{cell}.json"
        tested = sha256(wheel)
        evidence.parent.mkdir(exist_ok=True)
        evidence.unlink(missing_ok=True)
        try:
            session.run("pytest", "tests/kernels", "--cell", cell.name, "--evidence", str(evidence), *session.posargs)
        finally:
            if evidence.exists():  # the report takes it for this wheel alone
                stamped = json.loads(evidence.read_bytes()) | {"wheel_sha256": tested}
                evidence.write_text(json.dumps(stamped, indent=2) + "\n")
        # A GPU runner with a broken driver would otherwise pass, on the CPU.
        if (level := os.environ.get("STRATA_REQUIRE_LEVEL")) and level not in stamped["kernels"].values():
            session.error(f"No kernel of {cell} was tested as {level}. Check this machine's GPU, driver and torch.")
    shutil.rmtree(session.virtualenv.location, ignore_errors=True)  # over a gigabyte, and never used again


def add_session(name: str, step: Callable[[nox.Session, Sequence[Cell]], None], cells: Sequence[Cell]) -> None:
    def run(session: nox.Session) -> None:
        step(session, cells)

    run.__doc__ = f"{step.__name__.capitalize()} {', '.join(map(str, cells)) if len(cells) < 3 else 'every cell'}."
    nox.session(name=f"{step.__name__}-{name}", reuse_venv=step is build)(run)


groups: dict[str, list[Cell]] = {}
for each in CELLS:
    groups.setdefault(each.arch.name, []).append(each)
    groups[each.name] = [each]
for group, members in {**groups, "all": list(CELLS)}.items():
    add_session(group, build, members)
    add_session(group, test, members)


def prepare_suite(session: nox.Session, needs: Sequence[str] = BUILD_NEEDS) -> None:
    session.install(*needs, *nox.project.dependency_groups(PYPROJECT, "tests"))
    script(session, "build_launcher")


@nox.session(reuse_venv=True)
def tests(session: nox.Session) -> None:
    """Run the project's own suite, but for its slowest tests. It needs no GPU."""
    prepare_suite(session)
    session.run(*PYTEST, *(session.posargs or ("-m", "not slow")), env=FROM_CHECKOUT)


@nox.session(reuse_venv=True)
def slow(session: nox.Session) -> None:
    """Run the suite's slowest tests."""
    prepare_suite(session)
    session.run(*PYTEST, "-m", "slow", *session.posargs, env=FROM_CHECKOUT)


@nox.session(reuse_venv=True)
def simulator(session: nox.Session) -> None:
    """Test every instruction's form and every arch on the simulator, and plant a fault in each lowering."""
    prepare_suite(session)
    session.run(*PYTEST, "tests/simulator", "tests/results", env=FROM_CHECKOUT | {"STRATA_TEST_THOROUGH": "1"})
    script(session, "plant_faults", *session.posargs)


@nox.session(reuse_venv=True)
def tritons(session: nox.Session) -> None:
    """Test lowerings and live compiles under each supported Triton, or others: nox -s tritons -- tests/activation"""
    prepare_suite(session)
    for release in (each for each in LOCKED_TRITONS if Version.parse(each) >= OLDEST_TRITON):
        # torch only holds CPU tensors in these tests, so the Triton that it pins may be shadowed.
        folder = Path(session.virtualenv.location, f"triton-{release}").absolute()
        if not folder.exists():
            session.install(NO_BYTECODE, "--no-deps", "--target", str(folder), f"triton=={release}.*")
        env = {"PYTHONPATH": f"{folder}:{FROM_CHECKOUT['PYTHONPATH']}", "STRATA_EXPECT_TRITON": release}
        session.run(*PYTEST, *(session.posargs or ["tests/lowering", *LIVE_TESTS]), env=env)


@nox.session
def lowest(session: nox.Session) -> None:
    """Run the suite with the lowest version that each of our requirements allows."""
    declared = [*BUILD_NEEDS, *PYPROJECT["project"]["optional-dependencies"]["dask"]]
    prepare_suite(session, [requirement.replace(">=", "==") for requirement in declared])
    session.run(*PYTEST, *session.posargs, env=FROM_CHECKOUT)


@nox.session(reuse_venv=True)
def gpu(session: nox.Session) -> None:
    """Run the tests that launch on a real sm90 GPU. Without one, this fails where `tests` would skip them."""
    prepare_suite(session)
    session.run(
        "python", "-c", "import torch; assert torch.cuda.get_device_capability() == (9, 0), 'needs an sm90 GPU'"
    )
    session.run(
        "pytest", "tests/gpu", "tests/results", "tests/audit/test_on_gpu.py", *session.posargs, env=FROM_CHECKOUT
    )


@nox.session(reuse_venv=True)
def hip(session: nox.Session) -> None:
    """Compile strata/compat.cuh for AMD's GPUs. It needs hipcc: apt install hipcc libamdhip64-dev rocm-device-libs"""
    session.install("pytest")
    session.run("pytest", "tests/hip", *session.posargs)


@nox.session(reuse_venv=True)
def hosts(session: nox.Session) -> None:
    """Run the runtime's tests under Wine and QEMU, from installed wheels: -- [--platform NAME] [--quick]"""
    session.install(*BUILD_NEEDS, "pytest")
    script(session, "hosts", *session.posargs)


@nox.session(reuse_venv=True)
def tutorial(session: nox.Session) -> None:
    """Follow the tutorials up to their GPU steps, in a new environment with no C compiler, and run the workflow."""
    session.install("markdown-it-py", "pytest", "pyyaml")
    session.run("pytest", "tests/tutorial", *session.posargs)


@nox.session(reuse_venv=True)
def docs(session: nox.Session) -> None:
    """Build the manual into site/. Any warning, such as a broken link, fails it."""
    session.install(NO_BYTECODE, *nox.project.dependency_groups(PYPROJECT, "docs"))
    session.run("mkdocs", "build", "--strict", *session.posargs, env={"NO_MKDOCS_2_WARNING": "1"})


@nox.session(reuse_venv=True)
def examples(session: nox.Session) -> None:
    """Record, build and serve other projects' kernels with no GPU. It takes several minutes."""
    session.install(*BUILD_NEEDS, "-r", "tests/examples/requirements.txt")
    if not session.posargs or "engines" in " ".join(session.posargs):  # they take a gigabyte
        session.install("--no-deps", "-r", "tests/examples/engines.txt")
        session.install("-r", "tests/examples/engines-need.txt")
    script(session, "build_launcher")
    session.run("pytest", "tests/examples", *session.posargs, env=FROM_CHECKOUT)


@nox.session(reuse_venv=True)
def corpus(session: nox.Session) -> None:
    """Record, build and verify six public projects on every arch, in about an hour: -- [--only NAME] [--arch LIST]"""
    session.install(*BUILD_NEEDS, "-r", "examples/corpus/requirements.txt")
    python_only = {"MAMBA_SKIP_CUDA_BUILD": "TRUE", "MAMBA_FORCE_BUILD": "TRUE"}
    session.install("--no-deps", "--no-build-isolation", "mamba-ssm==2.3.2.post1", env=python_only)
    script(session, "build_launcher")
    script(session, "corpus", *session.posargs)


@nox.session(reuse_venv=True)
def lint(session: nox.Session) -> None:
    """Check style, types, the layers of imports, the requirements, the workflows and cibuildwheel's settings."""
    session.install(NO_BYTECODE, *BUILD_NEEDS, *nox.project.dependency_groups(PYPROJECT, "lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("lint-imports", "--no-cache", env=FROM_CHECKOUT)
    script(session, "check_requirements")
    script(session, "actionlint")
    session.run("zizmor", "--offline", "--pedantic", "--strict-collection", ".github")
    session.run("cibuildwheel", "--platform", "linux", "--print-build-identifiers")


@nox.session(name="audit-peers", reuse_venv=True)
def audit_peers(session: nox.Session) -> None:
    """Compare the binary reader with cuobjdump on other projects' wheels. It downloads gigabytes."""
    session.install(*BUILD_NEEDS)
    script(session, "compare_cuobjdump", *session.posargs)


@nox.session(reuse_venv=True)
def report(session: nox.Session) -> None:
    """Show each kernel on each arch in dist/, and write dist/report.html."""
    session.install(*BUILD_NEEDS)
    strata_build(session, "report", str(DIST), "--html", str(DIST / "report.html"), *session.posargs)


@nox.session(reuse_venv=True)
def prune(session: nox.Session) -> None:
    """Shrink the store: nox -s prune -- --max-size 2GB"""
    session.install(*BUILD_NEEDS)
    strata_build(session, "prune", *session.posargs)


@nox.session(reuse_venv=True)
def rebuild(session: nox.Session) -> None:
    """Prove that HEAD gives the same wheels in another setting: nox -s rebuild -- [CELL] [--against dist]"""
    session.install(*BUILD_NEEDS)
    script(session, "rebuild", *session.posargs)


@nox.session(venv_backend="none")
def plan(session: nox.Session) -> None:
    """List a release's jobs, from the matrix."""
    session.run(sys.executable, "scripts/plan_release.py", *session.posargs, env=FROM_CHECKOUT)


@nox.session(reuse_venv=True)
def runtime(session: nox.Session) -> None:
    """Build and test the runtime with cibuildwheel, twice alike, then cross-build it. Needs Docker or Podman."""
    session.install(*nox.project.dependency_groups(PYPROJECT, "runtime"))
    first, second = (Path(session.create_tmp(), name).absolute() for name in ("first", "second"))
    for folder, env in ((first, {}), (second, {"CIBW_TEST_SKIP": "*"})):
        shutil.rmtree(folder, ignore_errors=True)
        session.run("cibuildwheel", "--platform", "linux", "--output-dir", str(folder), env=env)
    (wheel,) = first.glob(RUNTIME_WHEELS)
    if sha256(wheel) != sha256(second / wheel.name):
        session.error(f"Two builds of {wheel.name} differ. Compare {first} with {second}.")
    DIST.mkdir(exist_ok=True)
    shutil.copy(wheel, DIST)
    session.install(*BUILD_NEEDS)
    others = ",".join(name for name, platform in PLATFORMS.items() if platform != BUILD_PLATFORM)
    strata_build(session, "runtime", "--platform", others, "--out", str(DIST))


@nox.session(name="check-release", reuse_venv=True)
def check_release(session: nox.Session) -> None:
    """Check dist/ as a whole, and against the previous tag's published wheels."""
    session.install(*BUILD_NEEDS)
    strata_build(session, "check-set", str(DIST), "--release", __version__)
    previous = Path(session.create_tmp(), "previous")
    shutil.rmtree(previous, ignore_errors=True)
    script(session, "fetch_previous", str(previous))
    against = ["--against", str(previous)] if previous.exists() else []
    strata_build(session, "report", str(DIST), "--html", str(DIST / "report.html"), *against, *session.posargs)


@nox.session(reuse_venv=True)
def index(session: nox.Session) -> None:
    """Write a static index into site/simple: nox -s index -- [DIR] [--files-at URL]"""
    session.install(*BUILD_NEEDS)
    strata_build(session, "index", "--out", str(ROOT / "site/simple"), *(session.posargs or [str(DIST)]))


@nox.session(reuse_venv=True)
def publish(session: nox.Session) -> None:
    """Upload dist/ with a token, cells first. It registers new names; the workflow publishes every other release."""
    session.install(*BUILD_NEEDS, *nox.project.dependency_groups(PYPROJECT, "publish"))
    cells, runtimes = (sorted(map(str, DIST.glob(name))) for name in ("strata_kernels_sm*.whl", RUNTIME_WHEELS))
    strata_build(session, "check-set", *(cells + runtimes or [str(DIST)]), "--release", __version__)
    for wheels in (cells, runtimes):
        session.run("twine", "upload", *session.posargs, *wheels)


if __name__ == "__main__":
    nox.main()

"""`strata-kernels install`, with the real pip and uv, in a new environment."""

import importlib.util
import os
import subprocess
import sys
import sysconfig
import venv
from types import SimpleNamespace

import pytest

from release.repacking import write_wheel
from strata_kernels import __version__
from strata_kernels.cli import main
from strata_matrix import this_platform

CELLS = ("sm75-cu12", "sm75-cu13", "sm80-cu12", "sm90-cu12")
PROGRAM = """
import sys
from strata_kernels.cli import main
from support.standin import Machine
library, log, driver, gpus, *arguments = sys.argv[1:]
Machine(library, log).start(*map(int, gpus.split()), driver=int(driver))
sys.exit(main(["install", *arguments]))
"""


def publish(folder, name, *lines):
    info = f"{name.replace('-', '_')}-1.0"
    metadata = "\n".join(["Metadata-Version: 2.1", f"Name: {name}", "Version: 1.0", *lines, ""])
    files = {"METADATA": metadata.encode(), "WHEEL": b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\n"}
    write_wheel(folder / f"{info}-py3-none-any.whl", {f"{info}.dist-info/{key}": files[key] for key in files})


@pytest.fixture
def environment(tmp_path, machine):
    wheels, root = tmp_path / "wheels", tmp_path / "my énv"
    wheels.mkdir()
    for cell in CELLS:
        publish(wheels, f"demo-{cell}")
    extras = (f'Provides-Extra: {cell}\nRequires-Dist: demo-{cell}==1.0; extra == "{cell}"' for cell in CELLS)
    publish(wheels, "demo", *extras)
    venv.create(root, symlinks=os.name != "nt")
    python = os.path.join(sysconfig.get_path("scripts", "venv", {"base": str(root)}), os.path.basename(sys.executable))
    # The environment's own index settings are all that tells the installer where the wheels are.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "UV"))}
    env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels)}
    env |= {"UV_CONFIG_FILE": str(tmp_path / "uv.toml"), "PYTHONPATH": os.pathsep.join(sys.path), "PYTHONUTF8": "1"}
    if os.environ.get("QEMU_EXECVE"):  # pip runs `uname` if it finds one, and the emulator cannot run this machine's
        env["PATH"] = str(root)
    (tmp_path / "uv.toml").write_text(f"no-index = true\nno-cache = true\nfind-links = ['{wheels}']\n")

    def install(gpus, driver, *arguments, **more):
        command = [python, "-c", PROGRAM, machine.library, machine.log, str(driver), gpus, *arguments]
        return subprocess.run(command, env=env | more, capture_output=True, encoding="utf-8", errors="replace")

    def installed():
        return sorted(path.name.partition("-")[0] for path in root.rglob("demo*.dist-info"))

    return SimpleNamespace(root=root, install=install, installed=installed)


def test_pip_installs_just_the_cells_of_these_gpus(environment):
    """The project has no sm86 and no sm90-cu13, which the command learns from the main wheel."""
    done = environment.install("86 90 86", 13000, "demo")
    assert done.returncode == 0, done.stderr
    assert environment.installed() == ["demo", "demo_sm80_cu12", "demo_sm90_cu12"]
    assert "sm86 has no wheel of its own, and gets sm80's" in done.stderr


@pytest.mark.skipif(not importlib.util.find_spec("uv"), reason="uv is not installed")
def test_an_environment_that_uv_made_gets_uv(environment):
    import uv

    with (environment.root / "pyvenv.cfg").open("a") as settings:
        settings.write("uv = 0.9.0\n")
    done = environment.install("75", 12040, "demo", UV=uv.find_uv_bin(), PIP_FIND_LINKS="")
    assert done.returncode == 0, done.stderr
    assert environment.installed() == ["demo", "demo_sm75_cu12"]
    assert {path.read_text().strip() for path in environment.root.rglob("INSTALLER")} == {"uv"}
    refused = environment.install("120", 13000, "demo", UV=uv.find_uv_bin())
    assert (refused.returncode, "It has sm75 sm80 sm90" in refused.stderr) == (1, True)


def test_a_failed_installer_fails_the_command(environment):
    done = environment.install("75", 13000, "absent")
    assert (done.returncode, "-- --find-links DIR" in done.stderr, environment.installed()) == (1, True, [])


@pytest.mark.isolated
def test_a_dry_run_follows_the_driver_and_torch(machine, capsys, monkeypatch, tmp_path):
    def requirement(*arguments):
        assert main(["install", "--dry-run", *arguments]) == 0
        return capsys.readouterr().out.split()[-1].strip("'\"").removesuffix(f"=={__version__}")

    def with_torch(cuda):
        (tmp_path / "torch").mkdir(exist_ok=True)
        (tmp_path / "torch/__init__.py").touch()
        (tmp_path / "torch/version.py").write_text(f"__version__ = '2.13.0'\ncuda = {cuda!r}\n")

    with_torch(None)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("strata_kernels.doctor.installing.find_packaged", lambda name: None)
    machine.start(75, 120, driver=13000)
    assert requirement() == "strata-kernels[sm75-cu13,sm120-cu13]"
    assert requirement("--driver", "570.86") == "strata-kernels[sm75-cu12,sm120-cu12]"
    assert requirement("--arch", "8.9") == "strata-kernels[sm89-cu12,sm89-cu13]"
    assert requirement("My_Engine==2.1", "--arch", "sm80", "--driver", "12.4") == "my-engine[sm80-cu12]==2.1"
    with_torch("12.6")
    assert requirement() == "strata-kernels[sm75-cu12,sm120-cu12]"
    assert requirement("--arch", "sm89", "--", "--quiet") == "strata-kernels[sm89-cu12]"
    assert main(["install", "--dry-run", "--driver", "12.4"]) == 1
    assert "need a driver for CUDA 12.8 (570 or later)" in capsys.readouterr().err
    assert main(["install", "--dry-run", "--arch", "sm87"]) == (this_platform() != "linux-aarch64")
    assert not machine.calls("context")


@pytest.mark.isolated
def test_no_gpu_and_a_wrong_name_say_what_to_do(machine, capsys):
    machine.start()
    assert main(["install", "demo"]) == 1
    assert "strata-kernels install demo --arch sm75" in capsys.readouterr().err
    for wrong in ("demo[sm75]", "./dist", "demo>=1"):
        with pytest.raises(SystemExit, match="2"):
            main(["install", wrong])

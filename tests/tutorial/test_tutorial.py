"""Runs the tutorial's own commands, as a newcomer with no C compiler would."""

import itertools
import os
import re
import shutil
import subprocess
import tomllib
import venv
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
COMPILER = re.compile(r"(.*-)?(cc|gcc|g\+\+|c\+\+|c89|c99|cpp|clang(\+\+)?|as|ld(\.\w+)?|nvcc|ptxas)(-[\d.]+)?")


def commands_before_the_gpu_step():
    tokens = MarkdownIt().parse((ROOT / "docs/tutorial.md").read_text(encoding="utf-8"))
    for token, following in itertools.pairwise(tokens):
        if token.type == "heading_open" and "GPU" in following.content:
            return
        if token.type == "fence" and token.info == "sh":
            yield token.content
    raise AssertionError("the tutorial has no GPU step")


def programs_without_compilers(folder):
    folder.mkdir()
    for program in Path("/usr/bin").iterdir():
        if not COMPILER.fullmatch(program.name) and not program.name.startswith(("python", "pip")):
            (folder / program.name).symlink_to(program)
    return folder


def test_the_tutorial_ends_with_installed_wheels_and_a_working_launcher(tmp_path):
    clone, environment = tmp_path / "clone", tmp_path / "venv"
    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build", "dist", "site"))
    venv.create(environment, with_pip=True)
    # The newest torch would make this test change by itself.
    group = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["dependency-groups"]["tests"]
    (tmp_path / "pins.txt").write_text("\n".join(pin for pin in group if "==" in pin))
    env = {name: value for name, value in os.environ.items() if name not in ("CC", "PYTHONPATH", "VIRTUAL_ENV")}
    env |= {
        "PATH": f"{environment}/bin:{programs_without_compilers(tmp_path / 'bin')}",
        "STRATA": str(clone),
        "PIP_CONSTRAINT": str(tmp_path / "pins.txt"),
        # Compiling only the modules of torch that get imported is much quicker.
        "PIP_COMPILE": "0",
        "PYTHONDONTWRITEBYTECODE": "",
    }
    subprocess.run(["bash", "-euxc", "".join(commands_before_the_gpu_step())], cwd=tmp_path, env=env, check=True)

    program = "import strata_kernels as s; print(*(m.cell for m in s.load('softener-kernels').installed.manifests))"
    cells = subprocess.check_output(["python", "-c", program], cwd=tmp_path, env=env, text=True)
    assert cells.split() == ["sm75-cu12", "sm75-cu13", "sm90-cu12", "sm90-cu13"]
    (record,) = environment.glob("lib/*/site-packages/strata_kernels-*.dist-info/toolchain.json")
    assert "(host-" in record.read_text(), "the launcher was not built by the locked compiler"

"""No command that we show or generate asks an installer for a name that a stranger may hold in an index."""

import ast
import re
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
FOLDERS = (".ci", ".github", "benchmarks", "buildtools", "docs", "examples", "kernels", "matrix", "scripts")
SUFFIXES = ("", ".md", ".py", ".in", ".yml", ".toml", ".sh", ".svg", ".html", ".txt", ".c")
COMMAND = re.compile(r"\b(?:pip3? (?:install|download|wheel)|pipx \w+|uvx|uv (?:add|tool \w+))\b((?:(?!&&| #)[^\n`])*)")
# Other people's packages, which an index holds under their own names.
PUBLIC = {"apache-tvm-ffi", "nox", "numpy", "pre-commit", "setuptools", "sgl-kernel", "torch", "triton"}
PUBLIC |= {"cibuildwheel", "packaging", "pyelftools", "twine"}
# Advice in which a variable stands for torch, Triton, cudart, or a package that packages.toml lists.
PUBLIC_VARIABLES = {
    "patches.py": {"{name}"},
    "torch_builds.py": {"{requirement}"},
    "libraries.py": {"{cuda.cudart_package}"},
    "checks.py": {"{options}", "{subject.distribution}", "{subject.distribution}{pin}"},
}
TAKES_A_VALUE = "-r|-f|--(?:extra-)?index-url|--find-links|--target|--wheel-dir|--(?:no|only)-binary|--dest"
PATH_OR_FILE = re.compile(r"\.|\$\{STRATA\}|.*\.(whl|tar\.gz)$")


def names_asked_for(text):
    text = re.sub(r"(pipx run \S+).*", r"\1", text.replace("\\\n", " "))  # the rest is for that program
    for command in COMMAND.findall(text):
        if re.match(r" --index-url \S+ (?!.*--extra-index-url)", command):
            continue  # that index is the only one that is asked
        command = re.sub(r'"[^"]* @ [^"]*"|"\$\(.*|<<<.*', "", command)  # an address, a computed path, or input
        command = re.sub(r"\$\{\w+:\+(.*?)\}", r"\1", command)
        for word in re.sub(rf"(?<= )({TAKES_A_VALUE})\b[ =]?\S*", "", command).split():
            word = word.strip("\"'")
            if not (word.startswith("-") or PATH_OR_FILE.match(word)):
                yield re.split(r"[\[<>=~]", word)[0]


def texts_of(path):
    """A program's strings, with each variable in its braces, or else the whole file."""
    text = path.read_text(encoding="utf-8")
    if path.suffix != ".py":
        return [text]

    def spelled(node):
        if isinstance(node, ast.JoinedStr):
            return "".join(map(spelled, node.values))
        if isinstance(node, ast.List):
            return " ".join(map(spelled, node.elts))
        if isinstance(node, ast.Constant):
            return str(node.value)
        return f"{{{ast.unparse(node.value)}}}" if isinstance(node, ast.FormattedValue) else "-"

    kinds = (ast.JoinedStr, ast.Constant, ast.List)
    return [spelled(node) for node in ast.walk(ast.parse(text)) if isinstance(node, kinds)]


@pytest.mark.parametrize(
    "text",
    [
        'pip install --find-links dist "strata-kernels[sm75]"',
        "Run `python -m pip install -U torch \\\n  my-kernels`.",
        'uv pip install --extra-index-url https://example.com "{project}[sm75]"',
        "pip download strata-kernels[all]==0.2.0",
        "uv add strata-kernels",
        "pipx run strata-kernels doctor",
        "pip install --index-url https://example.com my-kernels --extra-index-url https://example.org",
    ],
)
def test_the_search_finds_a_command_that_asks_by_name(text):
    assert set(names_asked_for(text)) - PUBLIC


def test_no_doc_example_message_or_workflow_asks_for_our_names():
    files = [*ROOT.glob("*"), *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*"))]
    files = [path for path in files if path.is_file() and path.suffix in SUFFIXES and path.name != "CHANGELOG.md"]
    asked = {(path, name) for path in files for text in texts_of(path) for name in names_asked_for(text) if name}
    assert "torch" in {name for _, name in asked}
    assert not {(path, name) for path, name in asked if name not in PUBLIC | PUBLIC_VARIABLES.get(path.name, set())}


@pytest.mark.parametrize("address", ["", "file:///wheels/strata_kernels-1.0-py3-none-any.whl"])
def test_the_workflow_takes_strata_kernels_from_its_address_or_stops(tmp_path, address):
    workflow = yaml.safe_load((ROOT / ".github/workflows/kernels.yml").read_text())
    (tmp_path / "pip").write_text('#!/bin/sh\necho "$@"')
    (tmp_path / "pip").chmod(0o755)
    env = {"SOURCE": address, "TORCH": "2.13.0", "TRITON": "3.7.1", "REQUIREMENTS": "numpy 'a>=1'"}
    steps = {step["run"] for job in workflow["jobs"].values() for step in job["steps"] if step.get("name") == "install"}
    command = ["bash", "-ec", *steps]
    done = subprocess.run(command, env=env | {"PATH": f"{tmp_path}:/usr/bin:/bin"}, capture_output=True, text=True)
    expected = [
        f"install strata-kernels[build] @ {address} torch==2.13.0 numpy a>=1",
        "install --no-deps triton==3.7.1",
    ]
    assert done.stdout.splitlines() == (expected if address else [])
    assert (done.returncode == 0) == bool(address)

"""Runs a project's workflow without GitHub: its own shell steps for real, and a stand-in for each action."""

import glob
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import yaml

AUTHOR = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
NOTHING_TO_DO = "actions/setup-python", "actions/cache"


def git(*arguments, cwd):
    subprocess.run(["git", *AUTHOR, *map(str, arguments)], cwd=cwd, check=True, capture_output=True)


def evaluate(expression, context):
    """The part of GitHub's expressions that the workflow uses. What is not set is empty."""

    def as_python(found):
        word = found[0]
        if word in ("failure()", "cancelled()"):
            return "False"
        if word[0] == "'" or word == "fromJSON":
            return word
        return {"&&": " and ", "||": " or ", "!": " not "}.get(word) or repr(context.get(word, ""))

    python = re.sub(r"'[^']*'|\w+\(\)|&&|\|\||!(?!=)|[\w.-]+", as_python, expression)
    return eval(python.strip(), {"fromJSON": json.loads})


def filled(text, context):
    def spelled(found):
        value = evaluate(found[1], context)
        return value if isinstance(value, str) else json.dumps(value)

    return re.sub(r"\$\{\{(.*?)\}\}", spelled, str(text))


def holds(part, context):
    return evaluate(part.get("if", "'yes'").removeprefix("${{").removesuffix("}}"), context)


class WorkflowRun:
    def __init__(self, project, folder, env, variables):
        self._folder = folder
        self._variables = variables
        self._origin = folder / "owner/repository"
        shutil.copytree(project, self._origin, ignore=shutil.ignore_patterns("dist", "site", "build", "*.egg-info"))
        git("init", "--initial-branch=main", cwd=self._origin)
        git("commit", "--allow-empty", "--message=Start", cwd=self._origin)
        git("branch", "gh-pages", cwd=self._origin)
        self.commit(".gitignore", "")
        (folder / "bin").mkdir()
        (folder / "bin/gh").write_text("#!/bin/sh\n")
        (folder / "bin/gh").chmod(0o755)
        self._env = env | {"PATH": f"{folder / 'bin'}:{env['PATH']}", "GITHUB_SERVER_URL": folder.as_uri()}
        (call,) = yaml.safe_load((project / ".github/workflows/kernels.yml").read_text())["jobs"].values()
        self._workflow = yaml.safe_load((project / call["uses"]).read_text())
        declared = self._workflow[True]["workflow_call"]["inputs"]  # YAML reads `on` as true
        self.inputs = {name: each.get("default", "") for name, each in declared.items()} | call["with"]

    def commit(self, file, text):
        (self._origin / file).write_text(text)
        git("add", ".", cwd=self._origin)
        git("commit", "--message=Change", cwd=self._origin)

    def published(self):
        pages = tempfile.mkdtemp(dir=self._folder)
        git("clone", "--branch=gh-pages", self._origin, pages, cwd=self._folder)
        return Path(pages, "simple")

    def run(self, tag=""):
        """The jobs that ran, in order. Raises CalledProcessError at the first step that fails."""
        context = {"github.ref_type": "tag" if tag else "branch", "github.ref_name": tag or "main"}
        context |= {"github.event_name": "push", "github.repository": "owner/repository"}
        context |= {f"inputs.{name}": value for name, value in self.inputs.items()}
        context |= {f"vars.{name}": value for name, value in self._variables.items()}
        context |= {f"env.{name}": filled(text, context) for name, text in self._workflow["env"].items()}
        ran = []
        for name, job in self._workflow["jobs"].items():
            if holds(job, context):
                archs = job.get("strategy", {}).get("matrix", {}).get("arch")
                for arch in json.loads(filled(archs, context)) if archs else [""]:
                    own = self._run_job(job, context | {"matrix.arch": arch})
                    ran.append(name)
                context |= {
                    f"needs.{name}.outputs.{key}": filled(each, own) for key, each in job.get("outputs", {}).items()
                }
                context[f"needs.{name}.result"] = "success"
        return ran

    def _run_job(self, job, context):
        workspace, temporary = (Path(tempfile.mkdtemp(dir=self._folder)) for _ in range(2))
        context = context | {"runner.temp": str(temporary)}
        env = self._env | {name.removeprefix("env."): value for name, value in context.items() if name[:4] == "env."}
        env |= {"GITHUB_WORKSPACE": str(workspace), "RUNNER_TEMP": str(temporary)}
        env |= {"GITHUB_OUTPUT": str(temporary / "output"), "GITHUB_STEP_SUMMARY": str(temporary / "summary")}
        for step in job["steps"]:
            action = step.get("uses", "").partition("@")[0]
            if not holds(step, context) or action in NOTHING_TO_DO:
                continue
            if action:
                self._act(action, {name: filled(each, context) for name, each in step["with"].items()}, workspace)
                continue
            (temporary / "output").write_text("")
            own = {name: filled(text, context) for name, text in step.get("env", {}).items()}
            subprocess.run(["bash", "-exc", step["run"]], cwd=workspace, env=env | own, check=True)
            for name, _, value in (line.partition("=") for line in (temporary / "output").read_text().splitlines()):
                context[f"steps.{step['id']}.outputs.{name}"] = value
        return context

    def _act(self, action, given, workspace):
        path = workspace / given.get("path", "")
        artifacts = self._folder / "artifacts"
        if action == "actions/checkout":
            git("clone", "--branch", given.get("ref", "main"), self._origin, path, cwd=workspace)
        elif action == "actions/download-artifact":
            for artifact in artifacts.glob(given.get("pattern") or given["name"]):
                shutil.copytree(artifact, path, dirs_exist_ok=True)
        else:
            assert action == "actions/upload-artifact"
            files = list(path.iterdir()) if path.is_dir() else list(map(Path, glob.glob(str(path))))
            assert files, path
            (artifacts / given["name"]).mkdir(parents=True)
            for file in files:
                (shutil.copytree if file.is_dir() else shutil.copy)(file, artifacts / given["name"] / file.name)

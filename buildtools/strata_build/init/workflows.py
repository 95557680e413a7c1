"""The few lines by which a project calls our reusable workflow."""

import contextlib
import importlib.metadata
import json
import re
from dataclasses import dataclass
from importlib import resources

from strata_build.errors import InputError
from strata_build.init.settings import python_to_build_for
from strata_build.wheels.runtime import REUSABLE_WORKFLOW, root_folder
from strata_kernels.installing.choosing import installed_version
from strata_kernels.runtime.discovery import SHIPPED
from strata_matrix import CURRENT_TRITON, LOCKED_TORCHES

WORKFLOW = ".github/workflows/kernels.yml"
COPY = ".github/workflows/strata-kernels.yml"
_REPOSITORY = r"([\w.-]+/[\w.-]+?)(?:\.git)?@([\w./-]+)"


@dataclass(frozen=True)
class Needs:
    """What the workflow must install and build, beside the kernels."""

    torch: bool
    triton: bool
    requirements: list[str]
    build_library: str = ""


def workflow_files(needs: Needs, origin: str | None) -> dict[str, str]:
    """With no `origin` on GitHub to call it at, the project gets a copy of the reusable workflow."""
    origin = origin or _installed_from()
    found = re.fullmatch(_REPOSITORY, origin) if origin else None
    if origin and not found:
        raise InputError(f"--workflow-from is {origin!r}. Write it as OWNER/REPO@COMMIT.")
    inputs = {
        "strata-kernels": f"git+https://github.com/{found[1]}@{found[2]}" if found else "",
        "python": python_to_build_for(),
        "torch": _installed("torch", LOCKED_TORCHES[-1]) if needs.torch else "",
        "triton": _installed("triton", f"{CURRENT_TRITON}.*") if needs.triton else "",
        "requirements": " ".join(needs.requirements),
        "build-library": needs.build_library,
    }
    caller = (resources.files("strata_build") / "templates/kernels.yml.in").read_text(encoding="utf-8")
    caller = caller.replace("@USES@", f"{found[1]}/{REUSABLE_WORKFLOW}@{found[2]}" if found else f"./{COPY}")
    caller += "".join(f"      {name}: {json.dumps(value)}\n" for name, value in inputs.items() if value)
    if found:
        return {WORKFLOW: caller}
    return {WORKFLOW: caller, COPY: (root_folder() / REUSABLE_WORKFLOW).read_text(encoding="utf-8")}


def _installed(name: str, otherwise: str) -> str:
    """The release that the recording is made with. A build's own label, such as +cu130, is on no common index."""
    return (installed_version(name) or otherwise).partition("+")[0]


def _installed_from() -> str | None:
    """pip notes the commit of what it installs from a repository."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError, KeyError):
        noted = json.loads(importlib.metadata.distribution(SHIPPED).read_text("direct_url.json") or "{}")
        if on_github := re.fullmatch(r"\w+://(?:[^@/]*@)?github\.com/(.*?)/?", noted["url"]):
            return f"{on_github[1]}@{noted['vcs_info']['commit_id']}"
    return None

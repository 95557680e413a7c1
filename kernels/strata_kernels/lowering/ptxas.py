"""The flags that ptxas must get, and what its reports say."""

import re
from collections.abc import Sequence

from strata_matrix import Version

SAFE_ALLOCATION = "--regAllocOptLevel=2"
NO_FUSION = "--fmad=false"
_FAULTY_ALLOCATION_SINCE = Version(13, 0)
_ERROR = re.compile(r"ptxas.*?(?:, line (\d+); )?(?:error|fatal)\s*: (.*)")
_NEEDS_ARCH = re.compile(r"(.*) (?:requires|not supported on) \.target")
NEEDS_NEWER_PTX = "requires PTX ISA"


def safety_flags(ptxas: Version, given: Sequence[str]) -> list[str]:
    """What to add to the flags of any call. Triton passes this one to avoid a fault of every ptxas 13."""
    is_chosen = any("regAllocOptLevel" in flag for flag in given)
    return [SAFE_ALLOCATION] if ptxas >= _FAULTY_ALLOCATION_SINCE and not is_chosen else []


def read_resources(report: str) -> dict[str, int]:
    """The largest figures over every function in a `ptxas -v` report."""

    def largest(pattern: str) -> int:
        return max(map(int, re.findall(pattern, report)), default=0)

    return {
        "registers": largest(r"Used (\d+) registers"),
        "spills": largest(r"(\d+) bytes spill stores"),
        "static_shared": largest(r"(\d+) bytes smem"),
    }


def explain_errors(report: str, ptx: str) -> str:
    errors = _ERROR.findall(report)
    for line, message in errors:
        if line and (needs := _NEEDS_ARCH.match(message)):
            opcode = re.search(r"[a-z]\w*(\.[\w:]+)+", ptx.splitlines()[int(line) - 1])
            what = opcode[0] if opcode else needs[1]
            return f"uses {what}, which this arch lacks"
    return "fails in ptxas: " + "; ".join(list(dict.fromkeys(message for _, message in errors))[:3])

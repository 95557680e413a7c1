"""What activation would change for the installed Triton, which is not imported."""

import importlib.metadata
import os

from strata_kernels.doctor.findings import Finding, Fix
from strata_kernels.errors import update_command
from strata_kernels.live.installation import VOLTA_VARIABLE, volta_advice, why_no_live_compiles
from strata_kernels.lowering.table import lowerings_of_arch
from strata_matrix import KNOWN_RELEASES, Version, arch_for
from strata_matrix.faults import triton_faults

_TOPIC = "triton"
_HOW = "`strata-kernels run -- COMMAND` or strata_kernels.activate()"


def installed_triton() -> str | None:
    """Its version. torch's nightly builds and Windows's have it under other names."""
    names = ("triton", "pytorch-triton", "triton-windows")
    found = (each for name in names for each in importlib.metadata.distributions(name=name))
    return next((each.version for each in found if each.read_text("METADATA")), None)


def check_triton(version: str | None, number: int) -> Finding:
    if not version:
        return Finding("note", _TOPIC, "not installed, so nothing is compiled live. Wheels of kernels need no Triton")
    release = Version.parse(version)
    if release > Version.parse(KNOWN_RELEASES["triton"]["newest"]):
        fix = Fix("Install a strata-kernels that knows this Triton.", update_command())
        return Finding("warning", _TOPIC, f"{version} is newer than this strata-kernels, so activation is refused", fix)
    arch = arch_for(number)
    if (reason := why_no_live_compiles(release)) or not arch:
        reason = reason or f"sm{number} is not a known arch"
        return Finding("note", _TOPIC, f"{version} compiles by itself whatever the wheels lack, since {reason}")
    details = [f"{each.name}: {each.effect}" for each in lowerings_of_arch(arch)]
    details += [f"avoids {fault.name}: Triton {release} {fault.effect}" for fault in triton_faults(release, number)]
    if arch.matmul_triton and not os.environ.get(VOLTA_VARIABLE):
        details.append(f"This card's tensor cores would stay unused. {volta_advice(arch)}")
    text = f"{version}. {_HOW} compiles its kernels for {arch} with no C compiler"
    return Finding(
        "ok", _TOPIC, text + (", and changes these where a kernel needs it:" if details else ""), None, tuple(details)
    )

"""Keeps the module names of earlier releases importable. An old name gives the very module that took its place."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# An empty string stands for a package whose modules all went elsewhere.
MOVED = {
    "strata_build.cli": "strata_build.commands.main",
    "strata_build.commands.check_set": "strata_build.commands.releasing.check_set",
    "strata_build.commands.index": "strata_build.commands.releasing.index",
    "strata_build.commands.init": "strata_build.commands.building.init",
    "strata_build.commands.matrix": "strata_build.commands.building.matrix",
    "strata_build.commands.prune": "strata_build.commands.building.prune",
    "strata_build.commands.record": "strata_build.commands.running.record",
    "strata_build.commands.report": "strata_build.commands.releasing.report",
    "strata_build.commands.runtime": "strata_build.commands.building.runtime",
    "strata_build.commands.tune": "strata_build.commands.running.tune",
    "strata_build.commands.wheel": "strata_build.commands.building.wheel",
    "strata_build.compiling.cluster": "strata_build.compiling.remote",
    "strata_build.compiling.cuda_objects": "strata_build.compiling.cuda.objects",
    "strata_build.compiling.libraries": "strata_build.compiling.cuda.libraries",
    "strata_build.compiling.triton_jobs": "strata_build.compiling.triton.jobs",
    "strata_build.compiling.triton_worker": "strata_build.compiling.triton.worker",
    "strata_build.compiling.variants": "strata_build.compiling.triton.variants",
    "strata_build.files": "strata_build.store.files",
    "strata_build.folders": "strata_build.store.folders",
    "strata_build.lending": "strata_build.execution.lending",
    "strata_build.limits": "strata_build.execution.limits",
    "strata_build.planning.export_child": "strata_build.planning.front_end_child",
    "strata_build.planning.exporting": "strata_build.planning.front_ends",
    "strata_build.processes": "strata_build.execution.processes",
    "strata_build.progress": "strata_build.execution.progress",
    "strata_build.pruning": "strata_build.store.pruning",
    "strata_build.recording": "",
    "strata_build.recording.cpu_as_cuda": "strata_kernels.interop.pretending",
    "strata_build.recording.hook": "strata_build.workloads.recorder",
    "strata_build.recording.launches": "strata_build.project.recordings",
    "strata_build.recording.runs": "strata_build.workloads.recording",
    "strata_build.sizes": "strata_build.execution.sizes",
    "strata_build.text": "strata_build.project.text",
    "strata_build.tuning": "",
    "strata_build.tuning.hook": "strata_build.workloads.tuner",
    "strata_build.tuning.winners": "strata_build.project.tuning",
    "strata_build.validation": "strata_build.project.validation",
    "strata_kernels.answers": "strata_kernels.interop.device_queries",
    "strata_kernels.audit.command": "strata_kernels.cli.audit",
    "strata_kernels.audit.folders": "strata_kernels.audit.reading.folders",
    "strata_kernels.audit.installed": "strata_kernels.audit.reading.installed",
    "strata_kernels.audit.sources": "strata_kernels.audit.reading.arguments",
    "strata_kernels.audit.wheels": "strata_kernels.audit.reading.wheels",
    "strata_kernels.backends": "strata_kernels.audit.backends",
    "strata_kernels.cache": "strata_kernels.runtime.cache",
    "strata_kernels.capture": "strata_kernels.interop.capture",
    "strata_kernels.check": "strata_kernels.cli.check",
    "strata_kernels.descriptors": "strata_kernels.runtime.launching.descriptors",
    "strata_kernels.discovery": "strata_kernels.runtime.discovery",
    "strata_kernels.doctor.command": "strata_kernels.cli.doctor",
    "strata_kernels.driver": "strata_kernels.runtime.driver",
    "strata_kernels.entries": "strata_kernels.format.entries",
    "strata_kernels.import_hooks": "strata_kernels.interop.import_hooks",
    "strata_kernels.inspection": "strata_kernels.audit.inspection",
    "strata_kernels.libraries": "strata_kernels.runtime.libraries",
    "strata_kernels.loading": "strata_kernels.runtime.loading",
    "strata_kernels.manifest": "strata_kernels.format.manifest",
    "strata_kernels.matching": "strata_kernels.runtime.matching",
    "strata_kernels.selection": "strata_kernels.runtime.selection",
    "strata_kernels.signature": "strata_kernels.format.signature",
    "strata_kernels.source": "strata_kernels.interop.identity.format_1",
    "strata_kernels.start_up": "strata_kernels.activation.start_up",
}
# Names that changed as well: the old module, then the old name and where it is now.
RENAMED = {
    "strata_kernels.answers": {"Card": "strata_kernels.runtime.driver:Device"},
    "strata_kernels.loading": {
        "Target": "strata_kernels.runtime.loading:Launcher",
        "launch_target": "strata_kernels.runtime.loading:make_launcher",
    },
}


def find_moved(name: str) -> ModuleSpec | None:
    if name not in MOVED:
        return None
    return ModuleSpec(name, _Loader(), is_package=not MOVED[name])  # type: ignore[arg-type]


class _Loader:
    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        old = placeholder.__name__
        if MOVED[old]:
            module = sys.modules[old] = importlib.import_module(MOVED[old])
            for name, reference in RENAMED.get(old, {}).items():
                home, _, new_name = reference.partition(":")
                setattr(module, name, getattr(importlib.import_module(home), new_name))

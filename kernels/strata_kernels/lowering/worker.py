"""The process that runs one Triton's back end, for a build or a live compile."""

from dataclasses import asdict

from strata_kernels.format.signature import Json
from strata_kernels.lowering.back_end import compile_job
from strata_kernels.lowering.interface import BackEndJob, RefusedError
from strata_kernels.lowering.model import Task
from strata_kernels.lowering.table import lower_ptx
from strata_kernels.processes.forking import Channel


def _answer(message: Json) -> Json:
    try:
        if "ptx" in message:
            return lower_ptx(message["ptx"], message["lowerings"], Task(*message["task"]))._asdict()
        return asdict(compile_job(BackEndJob.from_json(message["job"])))
    except RefusedError as refused:
        return {"refused": asdict(refused)}


def main() -> None:
    Channel().serve(_answer)

"""The child's side of a job server. It reads one job a line, and answers with one line.

Each job runs in a fork: a compiler's output may depend on what its process compiled before, and any may abort or hang.
"""

import json
import os
import re
import resource
import select
import signal
import sys
from collections.abc import Callable

from strata_kernels.format.signature import Json
from strata_kernels.processes.memory_files import memory_file

Work = Callable[[Json], Json]
OUT_OF_MEMORY = re.compile(
    r"bad_alloc|MemoryError|out of memory|(cannot|failed to) allocate|allocation fail|insufficient memory",
    re.IGNORECASE,
)


class Channel:
    """Takes over stdin and stdout, so that nothing that a project reads or prints gets into the exchange."""

    def __init__(self) -> None:
        self._jobs, self._answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def receive(self) -> Json:
        job: Json = json.loads(self._jobs.readline() or sys.exit())
        return job

    def send(self, answer: Json) -> None:
        print(json.dumps(answer), file=self._answers, flush=True)

    def serve(self, work: Work) -> None:
        while True:
            self.send(self._forked(work, self.receive()))

    def _forked(self, work: Work, job: Json) -> Json:
        with memory_file() as log:
            reader, writer = os.pipe()
            if not (child := os.fork()):
                _answer_and_exit(work, job, log.fileno(), writer)
            os.close(writer)
            with open(reader) as pipe:
                # Input before an answer can only be its end: its caller has gone, and its work is not wanted.
                if pipe not in select.select([pipe, self._jobs], [], [])[0]:
                    os.kill(child, signal.SIGKILL)
                    sys.exit()
                text = pipe.read()
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            log.seek(0)
            output = log.read(1 << 20).decode(errors="replace")
        answer: Json = json.loads(text) if status == 0 and text else {"status": status or 1}
        said = re.search(r"(LLVM ERROR|Assertion|error):? .*", output)
        out_of_memory = answer.pop("out_of_memory", False) or bool(OUT_OF_MEMORY.search(output))
        return answer | {"said": said[0][:300] if said else "", "out_of_memory": out_of_memory}


def _answer_and_exit(work: Work, job: Json, log: int, writer: int) -> None:
    status = 1
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(job["time_limit"])
        os.dup2(log, 1)
        os.dup2(log, 2)
        try:
            answer = work(job)
        except Exception as error:
            answer = explain_error(error)
        with open(writer, "w") as pipe:
            json.dump(answer, pipe)
        status = 0
    finally:
        os._exit(status)


def explain_error(error: BaseException) -> Json:
    """The innermost cause, with the line of the user's code that led to it, where Triton gives one."""
    place = ""
    while True:
        node, text = getattr(error, "node", None), getattr(error, "src", None)
        if isinstance(text, str) and (number := getattr(node, "lineno", 0)):
            function = re.search(r"def\s+(\w+)", text)
            place = (
                f" (in {function[1] if function else 'the kernel'}: `{text.splitlines()[number - 1].strip()[:160]}`)"
            )
        if not error.__cause__:
            break
        error = error.__cause__
    # Triton may keep only the repr of what a kernel's code raised.
    message = getattr(error, "error_message", None) or f"{type(error).__name__}: {error}"
    return {
        "error": f"{message.strip()[:500]}{place}",
        "transient": isinstance(error, OSError) or isinstance(error.__context__, OSError),
        "out_of_memory": bool(OUT_OF_MEMORY.search(message)),
    }

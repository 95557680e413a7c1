"""`strata-kernels cache`."""

import argparse
import re
import shlex
import sys
from collections import Counter
from pathlib import Path

from strata_kernels.audit.text import counted, printable
from strata_kernels.errors import StrataError
from strata_kernels.format.sizes import show_size
from strata_kernels.live.entries import LiveImage, outcome_in
from strata_kernels.runtime.local_cache import LocalCache, user_cache
from strata_matrix import MatrixError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(action=_list)
    actions = parser.add_subparsers(metavar="ACTION")
    actions.add_parser("list", help="show its kernels and its size; the default").set_defaults(action=_list)
    actions.add_parser("clear", help="remove all that it holds").set_defaults(action=_clear)
    export = actions.add_parser("export", help="write a project that builds its launches into wheels")
    export.add_argument("folder", type=Path, metavar="DIR")
    export.add_argument("--name", help="the project's; default: the folder's, and -kernels")
    export.add_argument(
        "--only", action="append", default=[], metavar="PREFIX", help="only kernels whose module:function starts so"
    )
    export.set_defaults(action=_export)


def run(args: argparse.Namespace) -> int:
    try:
        args.action(user_cache(), args)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise StrataError(f"{error.filename}: {error.strerror}.") from None
    return 0


def _list(cache: LocalCache, args: argparse.Namespace) -> None:
    files = cache.files()
    images: Counter[tuple[str, str]] = Counter()
    sizes: Counter[tuple[str, str]] = Counter()
    for file in files:
        entry = cache.peek(file.key) if file.key and file.key.startswith("image") else None
        if entry and isinstance(image := outcome_in(entry), LiveImage):
            row = image.variant.kernel, image.manifest.cell.arch.name
            images[row] += 1
            sizes[row] += file.size
    print(f"{cache.folder}: {show_size(sum(file.size for file in files))} of {show_size(cache.limit)}")
    for row, count in sorted(images.items()):
        print(f"  {row[1]:<6} {counted(count, 'image'):>11} {show_size(sizes[row]):>9}  {printable(row[0])}")


def _clear(cache: LocalCache, args: argparse.Namespace) -> None:
    files = cache.files()
    for file in files:
        cache.remove(file)
    print(f"Removed {show_size(sum(file.size for file in files))} from {cache.folder}.")


def _export(cache: LocalCache, args: argparse.Namespace) -> None:
    from strata_kernels.live.export import export

    words = re.findall(r"[a-z0-9]+", args.folder.resolve().name.lower().removesuffix("kernels"))
    name = args.name or "-".join([*(words or ["my"]), "kernels"])
    if not re.fullmatch(r"[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?", name, re.ASCII):
        raise MatrixError(f"{name!r} is not a package's name. Use letters, digits and hyphens.")
    exported = export(cache, args.folder, name, args.only)
    for function, problem in {note.function: note.problem for note in exported.left_out}.items():
        print(printable(f"warning: {function} is left out: {problem}."), file=sys.stderr)
    kernels = {note.function for note in exported.kept}
    modules = ", ".join(sorted({function.partition(":")[0].partition(".")[0] for function in kernels}))
    print(printable(f"Wrote {name}, with {counted(len(kernels), 'kernel')} from {modules}."))
    print(f"Build it where those are installed: strata-build wheel {shlex.quote(str(args.folder))}")

"""`strata-build prune`."""

import argparse
import json

from strata_build.errors import InputError
from strata_build.store import Store
from strata_build.store.folders import store_folder
from strata_build.store.pruning import prune
from strata_kernels.format.sizes import show_size


def run(args: argparse.Namespace) -> int:
    if args.max_size is None and args.unused_days is None and not args.dry_run:
        raise InputError("Say what to keep, as in --max-size 2GB or --unused-days 30. --dry-run alone shows the size.")
    folder = store_folder()
    pruned = prune(Store(folder), max_size=args.max_size, unused_days=args.unused_days, dry_run=args.dry_run)
    if args.json:
        print(json.dumps({"format": 1, "store": str(folder), "dry_run": args.dry_run, **vars(pruned)}, indent=2))
    else:
        print(
            f"{folder}: {'would remove' if args.dry_run else 'removed'} {pruned.removed} entries "
            f"({show_size(pruned.removed_bytes)}), leaving {pruned.kept} ({show_size(pruned.kept_bytes)})"
        )
    return 0

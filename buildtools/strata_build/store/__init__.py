"""Compiled results by the hash of all that went into them."""

from strata_build.store.entries import Entry, Store, all_at_once, key_of, made_by_this_thread
from strata_kernels.format.digests import digest

__all__ = ["Entry", "Store", "all_at_once", "digest", "key_of", "made_by_this_thread"]

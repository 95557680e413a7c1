#!/usr/bin/env bash
# Builds causal-conv1d from its published source, unmodified, with no GPU. The wheels go to ./dist.
# It needs strata-kernels[build], and for the package's own setup.py: torch, setuptools and wheel.
#
#     build.sh --arch sm75,sm90 --cuda 13 [--torch 2.11] [--python 3.12]
set -euo pipefail
source=causal_conv1d-1.7.0
# These are the package's own switches for a wheel of its Python files alone.
export CAUSAL_CONV1D_SKIP_CUDA_BUILD=TRUE CAUSAL_CONV1D_FORCE_BUILD=TRUE
python -m pip download --quiet --no-deps --no-build-isolation --no-binary :all: -r "$(dirname "$0")/requirements.txt"
python -m pip wheel --quiet --no-deps --no-build-isolation --no-cache-dir --wheel-dir dist $source.tar.gz
unset CAUSAL_CONV1D_SKIP_CUDA_BUILD

tar xzf $source.tar.gz
[ -f $source/strata.toml ] || python -m strata_build init $source --name causal-conv1d-kernels
python -m strata_build wheel $source --out dist "$@"

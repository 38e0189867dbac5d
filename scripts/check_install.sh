#!/usr/bin/env bash
# Installs the last commit as a user would, from a wheel and from a git URL, and runs the demo with each.
# Only the wheel gets transformers, so the demo runs both with and without it.
# Each gets a fresh environment and empty caches, outside the checkout. It takes a few minutes.
# PYTHON and TORCH choose the interpreter and the torch requirement, as for ./dev.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
url=git+file://${root// /%20}@$(git -C "$root" rev-parse HEAD)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH
export PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1
export TILEWRIGHT_CACHE_DIR=$scratch/env/cache TRITON_CACHE_DIR=$scratch/env/kernels

for source in wheel git; do
  echo "Installing from $source"
  "${PYTHON:-python3}" -m venv --clear env
  package=$url
  if [ $source = wheel ]; then
    env/bin/pip wheel --no-deps --wheel-dir dist "$url"
    package="$(echo dist/*.whl)[models]"
  fi
  env/bin/pip install "${TORCH:-torch==2.13.0}" "$package"
  env/bin/pip check
  env/bin/tilewright info
  env/bin/tilewright demo
done
echo "Both installs ran the demo."

#!/bin/sh
# Builds a wheel in the given folder, with the shared libraries that it needs copied in.
set -eu
out=$(realpath -m "$1")
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

python3 -m venv "$scratch/venv"
PATH=$scratch/venv/bin:$PATH
pip install --quiet --disable-pip-version-check auditwheel patchelf
pip wheel --disable-pip-version-check --no-deps --config-settings build-dir=build-wheel --wheel-dir "$scratch" .
# MPI must be the launcher's own.
auditwheel repair --exclude 'libmpi*.so*' --wheel-dir "$out" "$scratch"/isobit-*.whl

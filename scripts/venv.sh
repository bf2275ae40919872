#!/bin/sh
# Makes the Python environment of the tests, linters and benchmarks in the given folder, or updates it.
set -eu
venv=$1
scripts=$(dirname "$0")
requirements=$scripts/../requirements-dev.txt

if [ -x "$venv/bin/python" ] && cmp -s "$requirements" "$venv/installed.txt"; then
    exit 0
fi
"$scripts/packages.sh" python
echo "Installing PyTorch and the other Python packages into $venv"
"$venv/bin/python" -c 'import pip' 2>/dev/null || python3 -m venv "$venv"
"$venv/bin/python" -m pip install --quiet --no-compile --disable-pip-version-check -r "$requirements"
cp "$requirements" "$venv/installed.txt"

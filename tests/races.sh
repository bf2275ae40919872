#!/bin/sh
# Runs what uses threads, from a build with ThreadSanitizer: the pool, the helper's courier and the server.
# Usage: PYTHON=python races.sh FOLDER
set -eu
build=$1
for case in x16/linear/odd x8/swiglu/odd x16/train/lora_odd x16/infer/odd; do
    "$build/test_ops" "$case"
done
"$build/test_engine" 'a_draft*'
"$build/test_helper" 'a_hung*'
ISOBIT=$build/isobit "$PYTHON" -m pytest -p no:cacheprovider -q --durations=3 tests/python/test_serve.py tests/python/test_serve_limits.py \
    -k 'seeds or as_if_alone or departed or leaving or bounded or shutdown or metrics'

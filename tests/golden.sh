#!/bin/sh
# Prints the digests of a short run, and of a sample from its result, in each arithmetic. They must be those in
# tests/fixtures/golden.txt on every machine. Usage: golden.sh COMMAND [ARGUMENT...]
set -eu
demo=$(dirname "$0")/../examples/demo
runs=$(mktemp -d)
trap 'rm -rf "$runs"' EXIT

fail() {
    cat "$runs/log" >&2
    exit 1
}

for math in x16 f32 x8; do
    "$@" train --model "$demo/model" --init --data "$demo/stories.jsonl" --out "$runs/$math" --math $math \
        --steps 4 --batch-size 3 --seq-len 128 --lr 7e-3 --seed 1 >"$runs/log" 2>&1 || fail
    "$@" generate --model "$runs/$math" --math $math --prompt "The otter, café" --temperature 0.7 --top-p 0.9 \
        --seed 1 --max-tokens 20 --ignore-eos --json >"$runs/sample" 2>"$runs/log" || fail
    echo "$math weights $(sha256sum <"$runs/$math/model.safetensors" | cut -c 1-64)"
    echo "$math sample $(sha256sum <"$runs/sample" | cut -c 1-64)"
done

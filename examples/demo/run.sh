#!/bin/sh
# Trains a tiny Llama three times, in different ways, and checks each result against the digest in README.md.
# Usage: run.sh [COMMAND [DEVICE of the first run]]
set -eu
here=$(dirname "$0")
isobit=${1:-$here/../../build/isobit}
runs=$(mktemp -d)
trap 'rm -rf "$runs"' EXIT
trap 'exit 130' INT TERM

expected=$(sed -n 's/^demo digest: *\([0-9a-f]\{64\}\)$/\1/p' "$here/../../README.md")
digests=$(printf '%s  README.md' "$expected")
differing=0

train() {
    run=$runs/$1
    shift
    printf '\n== Training from random weights: %s\n' "$*"
    "$isobit" train --model "$here/model" --init --data "$here/stories.jsonl" --out "$run" \
        --steps 500 --batch-size 3 --seq-len 128 --lr 7e-3 --seed 1 "$@"
    digest=$(sha256sum <"$run/model.safetensors" | cut -d ' ' -f 1)
    digests=$(printf '%s\n%s  %s' "$digests" "$digest" "$*")
    [ "$digest" = "$expected" ] || differing=1
}

train first --device "${2:-auto}"

printf '\n== Its stories\n'
seed=0
for prompt in "The otter" "One cold day" "It was a"; do
    seed=$((seed + 1))
    story=$("$isobit" generate --model "$runs/first" --prompt "$prompt" --temperature 0.7 --seed $seed \
        --max-tokens 60 2>"$runs/log") || { cat "$runs/log" >&2 && exit 1; }
    printf '%s%s\n' "$prompt" "$story"
done

if grep -qw avx2 /proc/cpuinfo; then
    train second --threads 1 --micro-batch 1 --isa avx2
else
    train second --threads 1 --micro-batch 1
fi
train third --threads 3 --isa reference

printf '\n== SHA-256 of the weights\n%s\n\n' "$digests"
if [ $differing = 1 ]; then
    echo "The digests differ. That is a fault in isobit: please report it, with this output." >&2
    exit 1
fi
echo "All three runs gave the digest in README.md."

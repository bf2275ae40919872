#!/bin/sh
# Installs isobit from a fresh wheel and from the last commit. Away from the checkout, the command and the
# module of each must then train the same weights as build/isobit.
set -eu
root=$(realpath "$(dirname "$0")/..")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
cp -r "$root/examples/demo/model" "$root/examples/demo/stories.jsonl" .

train() {
    "$1" train --model model --init --data stories.jsonl --steps 5 --out "$2"
}

check() {
    python3 -m venv "$1"
    "$1/bin/pip" install --quiet --disable-pip-version-check "$2"
    train "$1/bin/isobit" "$1/by-command"
    "$1/bin/python" -c 'import isobit, sys
run = isobit.train(model="model", init=True, data="stories.jsonl", steps=5, out=sys.argv[1])
print(isobit.Model(run).generate("The", max_tokens=8))' "$1/by-module"
    cmp expected/model.safetensors "$1/by-command/model.safetensors"
    cmp expected/model.safetensors "$1/by-module/model.safetensors"
    "$1/bin/python" -c 'import numpy
from isobit import nn, optim
model = nn.Linear(4, 2)
nn.functional.cross_entropy(model(numpy.eye(4)), [0, 1, 0, 1]).backward()
assert optim.Adam(model.parameters()).step() > 0'

    if [ -z "$(find "$1" -name libisobit-cuda.so)" ]; then
        echo "Skipped: finding the CUDA module, which was not built."
    else
        # Without a GPU these fail, but only after they have loaded the module.
        "$1/bin/isobit" generate --model expected --prompt The --max-tokens 1 --device cuda >cuda.log 2>&1 || :
        "$1/bin/python" -c 'import isobit; isobit.Runtime("cuda")' >>cuda.log 2>&1 || :
        grep -i cuda cuda.log || :
        if grep -q "no CUDA module" cuda.log; then exit 1; fi
    fi
    echo "Passed: $2"
}

train "$root/build/isobit" expected
[ $# != 0 ] || set -- wheel git
for source; do
    case $source in
    wheel)
        "$root/scripts/wheel.sh" dist
        check from-wheel dist/isobit-*.whl
        ;;
    git) check from-git "git+file://$root" ;;
    *) exit 2 ;;
    esac
done

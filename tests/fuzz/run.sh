#!/bin/sh
# Runs libFuzzer targets from the repository's root. Findings are written to FOLDER.
# Usage: run.sh FOLDER "LIBFUZZER FLAGS" [TARGET...]
set -eu
build=$1 flags=$2
shift 2
[ $# -gt 0 ] || set -- model tokenizer template data run request
work=$(mktemp -d -p /dev/shm)
trap 'rm -rf "$work"' EXIT
stored=tests/fixtures/run-format-1

fill_folder() {
    rm -rf "$FUZZ_FOLDER"
    cp -r $stored "$FUZZ_FOLDER"
    cp -r examples/demo/model "$FUZZ_FOLDER/demo"
    cp tests/python/templates/thinking.jinja "$FUZZ_FOLDER/demo/chat_template.jinja"
    mkdir "$FUZZ_FOLDER/shards" "$FUZZ_FOLDER/adapter"
    cp $stored/run/config.json "$FUZZ_FOLDER/shards"
    cp $stored/run/model.safetensors "$FUZZ_FOLDER/shards/one.safetensors"
    cp $stored/run/model.safetensors "$FUZZ_FOLDER/adapter/adapter_model.safetensors"
}

# Other seeds come from the tests' own files. The first byte chooses the file that an input replaces.
mkdir "$work/template" "$work/run"
cp tests/python/templates/*.jinja "$work/template"
split -l 1 tests/python/templates/language.txt "$work/template/line"
choice=0
for file in run.json log.jsonl checkpoints/step-000003/checkpoint.json; do
    { printf %s $choice && cat $stored/run/$file; } >"$work/run/$choice"
    choice=$((choice + 1))
done
cp -r tests/fuzz/seeds/* "$work"

export FUZZ_FOLDER="$work/folder" HF_HUB_OFFLINE=1 TMPDIR="$work"
for target; do
    fill_folder
    # shellcheck disable=SC2086 # a list of flags
    "$build/fuzz_$target" -max_len=4096 -timeout=120 -rss_limit_mb=3072 -artifact_prefix="$build/$target-" $flags \
        "$work/$target" >"$build/$target.log" 2>&1 || { tail -n 60 "$build/$target.log" && exit 1; }
    echo "$target: $(tail -n 1 "$build/$target.log")"
done

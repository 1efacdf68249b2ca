#!/usr/bin/env bash
# Train a search agent on HotpotQA, then score it.
#
#   examples/hotpotqa.sh [DATA_FOLDER] [key=value ...]
#
# DATA_FOLDER holds train.json and dev.json, or the official hotpot_train_v1.1.json and hotpot_dev_distractor_v1.json.
# Without it they are downloaded. RECIPE=paper/hotpotqa selects the paper's settings.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
recipe=${RECIPE:-hotpotqa}
if [[ ${1:-} == -h || ${1:-} == --help ]]; then
    sed -n '2,7s/^# \?//p' "${BASH_SOURCE[0]}"
    exit
fi
if ! command -v erl-train >/dev/null; then
    [[ -x $root/.venv/bin/erl-train ]] || make -C "$root" install
    PATH=$root/.venv/bin:$PATH
fi

if [[ $# -gt 0 && ($1 != *=* || -d $1) ]]; then
    data=$1
    shift
else
    data=$(erl-data download hotpotqa)
fi

# Prints the first of the files that the data folder has, quoted for YAML.
find_file() {
    local name path
    for name in "$@"; do
        path=$data/$name
        if [[ -f $path ]]; then
            echo "'${path//\'/\'\'}'"
            return
        fi
    done
    echo "error: $data has none of: $*" >&2
    return 2
}
train=$(find_file hotpot_train_v1.1.json train.json train.jsonl train.parquet)
dev=$(find_file hotpot_dev_distractor_v1.json dev.json dev.jsonl dev.parquet)

settings=("env.train=$train" "env.eval=$dev" "run.dir=runs/$(basename "$recipe" .yaml)" "$@")
for setting in "${settings[@]}"; do
    [[ $setting != run.dir=* ]] || run=${setting#run.dir=}
done

erl-train "$recipe" "${settings[@]}"
erl-eval "$run"

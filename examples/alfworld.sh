#!/usr/bin/env bash
# Train a household agent on ALFWorld, by SFT from the planner and then ERL. Score it on unseen rooms after each.
#
#   examples/alfworld.sh [DATA_FOLDER] [key=value ...]
#
# DATA_FOLDER is json_2.1.1 or the folder that holds it. Without it the games are downloaded.
# RECIPE=guide/alfworld selects the published settings, and RECIPE=alfworld a short run of ERL alone.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
if [[ ${1:-} == -h || ${1:-} == --help ]]; then
    sed -n '2,7s/^# \?//p' "${BASH_SOURCE[0]}"
    exit
fi
if ! command -v erl-train >/dev/null; then
    [[ -x $root/.venv/bin/erl-train ]] || make -C "$root" install
    PATH=$root/.venv/bin:$PATH
    python -c 'import importlib.util as u; exit(not u.find_spec("alfworld"))' || python -m pip install -e "${root}[alfworld]"
fi

if [[ $# -gt 0 && ($1 != *=* || -d $1) ]]; then
    data=$1
    shift
else
    data=$(erl-data download alfworld)
fi
[[ ! -d $data/json_2.1.1 ]] || data=$data/json_2.1.1

# Prints the first of the splits that the data folder has, quoted for YAML.
find_split() {
    local name path
    for name in "$@"; do
        path=$data/$name
        if [[ -d $path ]]; then
            echo "'${path//\'/\'\'}'"
            return
        fi
    done
    echo "error: $data has none of the folders: $*" >&2
    return 2
}
train=$(find_split train valid_train)
held_out=$(find_split valid_unseen valid_seen)

settings=("env.train=$train" "env.eval=$held_out" "run.dir=runs/$(basename "${RECIPE:-alfworld}" .yaml)" "$@")
for setting in "${settings[@]}"; do
    [[ $setting != run.dir=* ]] || run=${setting#run.dir=}
done

erl-train "${RECIPE:-household}" "${settings[@]}"
echo "Untrained:"
erl-eval "$run/config.yaml" "${settings[@]}" # the model that the run began from, with its settings
if [[ -d $run/sft ]]; then
    echo "After SFT:"
    erl-eval "$run/sft"
fi
echo "After training:"
erl-eval "$run"

#!/usr/bin/env bash
# Trains on an agent's logs, and serves the result only if it clearly beats the model that is live. See docs/logs.md.
#   weekly.sh LOGS [settings for erl-eval ...]
# LOGS holds all weeks so far. Every week starts from the same model, which still knows how to follow a lesson.
set -euo pipefail

logs=${1:?usage: weekly.sh LOGS [settings for erl-eval ...]}
shift
agent=$(realpath -m "${AGENT:-agent}") # holds the runs, the shipped models, and a link to the live one
recipe=${RECIPE:-logs}
model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
week=$(date +%G-W%V)
run=$agent/runs/$week # the same week's command resumes
old=$model
if [ -e "$agent/live" ]; then old=$agent/live; fi

erl-data check "$recipe" "env.train=$logs"
erl-train "$recipe" "env.train=$logs" "model.name=$model" "run.dir=$run"
if ! erl-eval "$recipe" "env.train=$logs" "model.name=$run" "$@" \
    --against "$old" --min-gain "${MIN_GAIN:-0.05}" --json >"$run/gate.json"; then
    echo "Nothing was shipped, and $old stays. See $run/gate.json and $run/report.html." >&2
    exit 1
fi

shipped=$agent/models/$week # apart from the run, which holds the logs
serve=$(erl-export "$run" "$shipped" | grep 'vllm serve') # with the parsers and the template that it was trained with
ln -sfn "$shipped" "$agent/live"
server=$(cat "$agent/server.pid" 2>/dev/null || true)
if grep -qsF "$agent/models/" "/proc/${server:-0}/cmdline"; then # last week's, and not a process that has its number now
    kill "$server"
    while grep -qsF "$agent/models/" "/proc/$server/cmdline"; do sleep 1; done
fi
nohup bash -c "exec env $serve --served-model-name agent --port ${PORT:-8000}" >"$agent/server.log" 2>&1 &
echo $! >"$agent/server.pid"
echo "Shipped $shipped. Its server is starting: see $agent/server.log."

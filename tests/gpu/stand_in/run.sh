#!/usr/bin/env bash
# run.sh PYTHON ARGUMENT...: runs that Python, and every one that it starts, with a stand-in card. It needs the CPU
# build of torch and g++. The library is compiled beside the Python's packages, in about ten seconds.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
torch=$("$1" -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])')
export STAND_IN_CARD=${torch%/*}/erl-stand-in-card.so

if [ ! "$STAND_IN_CARD" -nt "$here/card.cpp" ] || [ ! "$STAND_IN_CARD" -nt "$torch/version.py" ]; then
    g++ -std=c++20 -O0 -w -shared -fPIC "$here/card.cpp" -o "$STAND_IN_CARD.$$" \
        -I"$torch/include" -L"$torch/lib" -Wl,-rpath,"$torch/lib" -ltorch_cpu -lc10
    mv "$STAND_IN_CARD.$$" "$STAND_IN_CARD"
fi
PATH=$here/bin:$PATH PYTHONPATH=$here${PYTHONPATH:+:$PYTHONPATH} exec "$@"

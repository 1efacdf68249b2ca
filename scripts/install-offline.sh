#!/usr/bin/env bash
# Makes a virtual environment at the second argument, with no network. It sees every package of the Python that is the
# first argument, which stays as it is, and adds erl and the wheels that scripts/gather-wheels.sh has put in .whl/.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1
venv=$2

"$python" -m venv --clear --without-pip "$venv"
# Not --system-site-packages, which misses the packages of a Python that is itself in a virtual environment.
site=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
"$python" -c 'import site; print(f"import site; list(map(site.addsitedir, {site.getsitepackages()}))")' > "$site/node.pth"

pip=("$venv/bin/python" -m pip install --quiet --no-index --no-deps --no-compile)
"${pip[@]}" --ignore-installed .whl/*.whl
"${pip[@]}" --no-build-isolation --editable .

#!/bin/sh
# Install the committed project in each way that users can, outside the checkout, and run the main job.
# Usage: check_package.sh PYTHON, where that Python has the `build` module.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

git clone -q "$root" "$scratch/clone"
"$1" -m build --outdir "$scratch/dist" "$scratch/clone" >"$scratch/build.log" 2>&1 || { cat "$scratch/build.log"; exit 1; }
mkdir "$scratch/project"
cp "$scratch/clone/examples/demo.py" "$scratch/project"

for command in "pip install ../dist/*.whl" "pip install ../dist/*.tar.gz" "pip install git+file://$scratch/clone" "pip install ."; do
    (
        cd "$scratch/clone"
        rm -rf .venv-user
        python3 -m venv .venv-user && . .venv-user/bin/activate || exit 1
        $command -q
        cd "$scratch/project"
        python demo.py >demo.log
        echo hello | laichat sandbox | grep -q 'You: hello'
        cd "$VIRTUAL_ENV"/lib/*/site-packages
        ls pytest_laichat.py laichat_client/py.typed laichat_client/_proto/chat_pb2.pyi >/dev/null
        echo "$command: $(tail -n 1 "$scratch/project/demo.log")"
    )
done

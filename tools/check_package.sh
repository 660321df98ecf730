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
    "$1" -m venv --clear "$scratch/env"
    (
        PATH=$scratch/env/bin:$PATH
        cd "$scratch/clone"
        $command -q
        cd "$scratch/project"
        python demo.py >demo.log
        echo hello | laichat sandbox | grep -q 'You: hello'
        ls ../env/lib/*/site-packages/pytest_laichat.py ../env/lib/*/site-packages/laichat_client/py.typed \
            ../env/lib/*/site-packages/laichat_client/_proto/chat_pb2.pyi >/dev/null
        echo "$command: $(tail -n 1 demo.log)"
    )
done

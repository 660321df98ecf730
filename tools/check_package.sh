#!/bin/sh
# Install the committed project in each way that users can, outside the checkout. Then run the demo and the README's bot.
# Usage: check_package.sh PYTHON, where that Python has the `build` and `uv` modules.
set -eu
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

git clone -q "$root" "$scratch/clone"
"$1" -m build --outdir "$scratch/dist" "$scratch/clone" >"$scratch/build.log" 2>&1 || { cat "$scratch/build.log"; exit 1; }
uv=$("$1" -c 'import uv; print(uv.find_uv_bin())')
mkdir "$scratch/project"
cp "$scratch/clone/examples/demo.py" "$scratch/project"
(cd "$root" && "$1" -c 'from tests.support.samples import README_ECHO; print(README_ECHO)') >"$scratch/project/bot.py"
cat >"$scratch/project/talk_to_bot.py" <<'PYTHON'
import os
import subprocess
import sys

from laichat_client.testing import FakeChatServer

with FakeChatServer() as server:
    server.add_topic("general")
    server.rewind("helper", "general")
    settings = {"LAICHAT_ADDRESS": f"http://{server.address}", "LAICHAT_TOKEN": server.token("helper")}
    with subprocess.Popen([sys.executable, "bot.py"], env={"PATH": os.environ["PATH"], **settings}) as bot:
        try:
            print(server.wait_for_reply(server.say("general", "hello"), timeout=60).content)
        finally:
            bot.terminate()
PYTHON

wheel="../dist/*.whl"
url="git+file://$scratch/clone"
for command in "pip install $wheel" "pip install ../dist/*.tar.gz" "pip install $url" "pip install ." \
    "$uv pip install $wheel" "$uv pip install $url"; do
    (
        cd "$scratch/clone"
        rm -rf .venv-user
        python3 -m venv .venv-user && . .venv-user/bin/activate || exit 1
        $command -q
        cd "$scratch/project"
        python demo.py >demo.log
        test "$(python talk_to_bot.py)" = "You said: hello"
        echo hello | laichat sandbox | grep -q 'You: hello'
        cd "$VIRTUAL_ENV"/lib/*/site-packages
        ls pytest_laichat.py laichat_client/py.typed laichat_client/_proto/chat_pb2.pyi >/dev/null
        echo "$command: $(tail -n 1 "$scratch/project/demo.log")"
    )
done

#!/bin/sh
# Print the path of a Python of this version, such as 3.10: from the PATH, or else from pyenv.
for candidate in "python$1" "${PYENV_ROOT:-$HOME/.pyenv}/versions/$1".*/bin/python; do
    "$candidate" -c 'import ensurepip, sys; print(sys.executable)' 2>/dev/null && exit 0
done
echo "Python $1 is not installed" >&2
exit 1

# Sourced by every script: changes to the project root, updates .venv and adds it to PATH.
set -eu
cd "$(dirname "$0")/.."

run() {
    echo "+ $*" >&2
    "$@"
}

is_supported_python() {
    "$1" -c 'import sys; sys.exit(sys.version_info < (3, 15))' 2>/dev/null
}

find_python() {
    for python in python3.15 python3; do
        if is_supported_python "$python"; then
            return
        fi
    done
    echo "Python 3.15 or later is required, and none is on PATH." >&2
    exit 1
}

# Checking for pip also detects a virtualenv whose creation was interrupted.
if [ ! -x .venv/bin/pip ] || ! is_supported_python .venv/bin/python; then
    find_python
    run "$python" -m venv --clear .venv
fi

# The path is part of the checksum because the editable install records it.
checksum=$({ pwd -P; cat requirements.txt pyproject.toml; } | cksum)
if [ "$checksum" != "$(cat .venv/installed 2>/dev/null)" ]; then
    run .venv/bin/python -m pip install --quiet --disable-pip-version-check --upgrade \
        -r requirements.txt
    echo "$checksum" >.venv/installed
fi

PATH="$PWD/.venv/bin:$PATH"
export PATH

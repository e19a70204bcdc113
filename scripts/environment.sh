# Sourced by ./run and ./test, with $root set to the checkout.

# environment FOLDER STAMP REQUIREMENT...: a virtual environment that holds the requirements. It is
# made once. The file STAMP in it shows when they or pyproject.toml have changed since.
environment() {
    venv=$1
    stamp=$venv/$2
    shift 2
    wanted=$({ echo "$root $*"; cat "$root/pyproject.toml"; } | cksum)
    [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && return
    python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
        echo "error: gisagent needs Python 3.10 or later. Name one: PYTHON=python3.12 $0" >&2
        exit 3
    fi
    echo "Installing into $venv ..." >&2
    if "$python" -m venv "$venv" >/dev/null 2>&1; then
        "$venv/bin/python" -m pip install --quiet --disable-pip-version-check "$@" >&2
    elif "$python" -m pip --version >/dev/null 2>&1; then
        # Debian's Python lacks ensurepip, but its own pip can fill an empty environment.
        "$python" -m venv --without-pip "$venv"
        "$python" -m pip --python "$venv" install --quiet --disable-pip-version-check "$@" >&2
    else
        echo "error: cannot make $venv. On Debian or Ubuntu: sudo apt-get install python3-venv" >&2
        exit 3
    fi
    echo "$wanted" >"$stamp"
}

# shellcheck shell=bash
# Shared by the scripts: where the checkout is, and where tools get installed.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
tools=${WINGBEAT_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/wingbeat}

# once NAME STAMP COMMAND...: runs COMMAND unless it has already succeeded for this STAMP.
once() {
    local name=$1 stamp=$2
    shift 2
    mkdir -p "$tools"
    (
        flock 9
        [[ $(cat "$tools/$name.stamp" 2>/dev/null) == "$stamp" ]] && exit
        echo "installing $name into $tools" >&2
        "$@" >&2 && echo "$stamp" >"$tools/$name.stamp"
    ) 9>"$tools/$name.lock"
}

# python_env NAME: installs scripts/requirements/NAME.txt into the virtual environment $tools/NAME.
python_env() {
    local requirements=$root/scripts/requirements/$1.txt
    once "$1" "$(sha256sum <"$requirements")" make_python_env "$tools/$1" "$requirements"
}

make_python_env() {
    python3 -m venv "$1" && "$1/bin/pip" install --quiet --no-compile --requirement "$2"
}

# debian_packages NAME...: installs those of the packages that are missing.
debian_packages() {
    dpkg -s "$@" >/dev/null 2>&1 && return
    local sudo=()
    [[ $EUID == 0 ]] || sudo=(sudo)
    "${sudo[@]}" apt-get update -qq && "${sudo[@]}" apt-get install -y -qq "$@" >&2
}

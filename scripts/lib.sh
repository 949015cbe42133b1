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

# conda_packages NAME PACKAGE...: installs conda-forge's packages into $tools/NAME.
conda_packages() {
    once "$1" "${*:2}" micromamba create --quiet --yes --prefix "$tools/$1" --channel conda-forge "${@:2}"
}

# debian_packages NAME...: installs those of the packages that are missing.
debian_packages() {
    dpkg -s "$@" >/dev/null 2>&1 && return
    local sudo=()
    [[ $EUID == 0 ]] || sudo=(sudo)
    "${sudo[@]}" apt-get update -qq && "${sudo[@]}" apt-get install -y -qq "$@" >&2
}

# unpack_wheel NAME REQUIREMENT: puts one wheel's files, without its dependencies, in $tools/NAME.
unpack_wheel() {
    once "$1" "$2" python3 -m pip install --quiet --no-compile --no-deps --upgrade --target "$tools/$1" "$2"
}

# NVIDIA's PyTriton wheel holds a real Triton 2.51 that runs with no Docker and no GPU.
install_triton() {
    unpack_wheel triton nvidia-pytriton==0.7.0
}

# build_release DIR: builds Wingbeat, and lays it out in DIR as a release archive holds it.
build_release() {
    local built=${CARGO_TARGET_DIR:-$root/target}/release
    cargo build --release --locked --manifest-path "$root/Cargo.toml"
    mkdir -p "$1/bin"
    install "$built/wingbeat" "$1/bin/wingbeat"
    # Triton runs only on Linux.
    [[ $(uname) == Linux ]] || return 0
    install "$root/scripts/launch" "$1/bin/wingbeat-launch"
    install -D "$built/libwingbeat.so" "$1/backends/wingbeat/libtriton_wingbeat.so"
    # A link, not a copy: models share an engine only within one loaded library.
    mkdir "$1/backends/fastertransformer"
    ln -s ../wingbeat/libtriton_wingbeat.so "$1/backends/fastertransformer/libtriton_fastertransformer.so"
    cp -r "$root/model_repository" "$1"
}

# build_emulator DIR [FLAGS]: builds the emulated CUDA driver in DIR, with these flags for a sanitizer.
build_emulator() {
    debian_packages g++ make
    cuda_compiler
    mkdir -p "$1"
    flock "$1" make --silent --jobs="$(nproc)" --directory="$root/tests/emulator" \
        OUT="$1" CUDA="$cuda" SANITIZE="${2:-}" >&2
}

# build_gpu_kit DIR: lays out in DIR all that scripts/gpu-report runs.
build_gpu_kit() {
    build_emulator "$root/target/emulator/plain"
    install_triton
    build_release "$1"
    install -D --target-directory "$1/emulator" "$root/target/emulator/plain/libcuda.so.1"
    install -D --target-directory "$1/scripts" "$root"/scripts/gpu-{report,kernels}
    install -D --mode 644 --target-directory "$1/scripts/gpu_report" "$root"/scripts/gpu_report/*.py
    cp -r "$root/kernels" "$root/docs/gpu.md" "$1"
    # The server finds its libraries by a relative path. Its Python backend is left out.
    mkdir "$1/tritonserver"
    tar --create --directory "$tools/triton" --exclude 'libpython*' pytriton/tritonserver/bin nvidia_pytriton.libs |
        tar --extract --directory "$1/tritonserver"
}

# Docker's own compose, which checks the compose files with no Docker engine.
install_compose() {
    conda_packages compose docker-compose=5.5.1
}

# cuda_compiler: installs NVIDIA's compiler into the folder $cuda, and has cargo build the kernels with it.
cuda_compiler() {
    python_env cuda
    cuda=$(echo "$tools"/cuda/lib/python*/site-packages/nvidia/cu13)
    export NVCC=${NVCC:-$cuda/bin/nvcc}
}

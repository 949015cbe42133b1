name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    # scripts/test installs Debian 12's packages. This image adds the Rust that formats and lints the code.
    container:
      image: rust:1.95-bookworm
      options: --init --shm-size 2g
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          # The editing workload replays this repository's commits.
          fetch-depth: 0
      - uses: actions/setup-node@v4
        with:
          node-version: 20
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Install Python, rustfmt and clippy
        run: |
          apt-get update
          apt-get install --yes python3-pip python3-venv
          rustup component add rustfmt clippy
          git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: scripts/test

  package:
    strategy:
      fail-fast: false
      matrix:
        include:
          # The oldest glibc that the archives support is that of the system that builds them.
          - { runner: ubuntu-22.04, flags: "" }
          - { runner: ubuntu-22.04-arm, flags: --cpu }
          - { runner: macos-14, flags: --cpu }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: rustup default 1.95
      - run: scripts/package ${{ matrix.flags }}
      - name: Check the CPU kernels on this platform
        run: target/release/wingbeat check --device cpu
      - uses: actions/upload-artifact@v4
        with:
          name: wingbeat-${{ matrix.runner }}
          path: target/dist/*.tar.gz
          if-no-files-found: error

  extension:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 20
      - run: scripts/vscode-extension
      - uses: actions/upload-artifact@v4
        with:
          name: extension
          path: target/dist/wingbeat.vsix
          if-no-files-found: error

  release:
    if: startsWith(github.ref, 'refs/tags/')
    needs: [test, package, extension]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - name: Draft a release with the archives
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: gh release create "$GITHUB_REF_NAME" --draft --notes "See CHANGELOG.md." ./*.tar.gz wingbeat.vsix

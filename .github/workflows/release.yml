# Builds the wheel, the command and the C library for each platform, and tries them there.
# A tag makes a draft release of them.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: linux-x86_64, runner: ubuntu-22.04, library: libscull_c.so }
          - { name: linux-aarch64, runner: ubuntu-22.04-arm, library: libscull_c.so }
          - { name: windows-x86_64, runner: windows-2022, library: scull_c.dll, suffix: .exe }
          - { name: macos-arm64, runner: macos-14, library: libscull_c.dylib }
    runs-on: ${{ matrix.runner }}
    env:
      PACKAGE: scull-${{ matrix.name }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: rustup update stable --no-self-update
      - name: Test the kernels and the importers
        run: cargo test --locked -p scull-ir -p scull-threads -p scull-import -p scull-cpu -p scull-device --lib
      - name: Build the command and the C library
        run: |
          cargo build --release --locked -p scull-cli -p scull-capi
          python scripts/install-c --library "target/release/${{ matrix.library }}" "$PACKAGE"
          mkdir -p "$PACKAGE/bin" dist
          cp "target/release/scull${{ matrix.suffix }}" "$PACKAGE/bin"
          cp LICENSE README.md "$PACKAGE"
          "$PACKAGE/bin/scull" devices
          tar -czf "dist/$PACKAGE.tar.gz" "$PACKAGE"
      - name: Build the wheel for glibc 2.28
        if: runner.os == 'Linux'
        run: cp "$(scripts/build-wheel)" dist
      - name: Build the wheel
        if: runner.os != 'Linux'
        run: python -m pip wheel --no-deps --wheel-dir dist .
      - name: Try the wheel
        run: |
          python -m pip install dist/*.whl onnx pytest
          python -m pytest --noconftest tests/portable
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: dist

  pythons:
    needs: build
    strategy:
      matrix:
        python: ["3.9", "3.14"]
    runs-on: ubuntu-22.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: linux-x86_64
          path: dist
      - run: |
          python -m pip install dist/*.whl onnx pytest
          python -m pytest --noconftest tests/portable

  draft:
    if: github.ref_type == 'tag'
    needs: [build, pythons]
    runs-on: ubuntu-22.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --repo "$GITHUB_REPOSITORY" --notes "See CHANGELOG.md."
        env:
          GH_TOKEN: ${{ github.token }}

# Builds the wheels and the programs. Untried: it has never run.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: linux-x86_64, os: ubuntu-22.04 }
          - { name: linux-aarch64, os: ubuntu-22.04-arm }
          - { name: macos-arm64, os: macos-latest }
          - { name: windows-x86_64, os: windows-latest, features: --features tilegrad/static-dxc }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      # First, since on Linux the wheel's container leaves `target` to another user.
      - run: cargo build --release --locked ${{ matrix.features }}
      - uses: actions/upload-artifact@v4
        with:
          name: tilegrad-${{ matrix.name }}
          path: |
            target/release/tilegrad
            target/release/tilegrad.exe
      - uses: PyO3/maturin-action@v1
        with:
          manylinux: "2_28"
          args: --release --out dist
      - name: Try the wheel
        shell: bash
        run: pip install dist/*.whl && tilegrad train --device cpu --epochs 1
      - name: Both come with DXC
        if: runner.os == 'Windows'
        shell: bash
        env:
          WGPU_BACKEND: dx12
          # This fails where DXC is not built in, even if the machine has a dxcompiler.dll.
          WGPU_DX12_COMPILER: staticdxc
        run: |
          target/release/tilegrad.exe devices | grep 'with DXC'
          tilegrad devices | grep 'with DXC'
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.name }}
          path: dist/*.whl

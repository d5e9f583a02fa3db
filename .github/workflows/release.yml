# Builds the wheels, tests each on a real machine of its kind, and attaches them to the release of a tag.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  linux-and-windows:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag is the version
        if: github.ref_type == 'tag'
        run: grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" pyproject.toml
      - uses: mamba-org/setup-micromamba@v2
      - run: make wheels
      - uses: actions/upload-artifact@v4
        with: { name: wheels-linux-and-windows, path: dist/*.whl }

  macos:
    runs-on: macos-14
    strategy:
      matrix:
        python: ["3.11", "3.12"]
    env:
      ARCHFLAGS: -arch arm64
      MACOSX_DEPLOYMENT_TARGET: "14.0"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: { python-version: "${{ matrix.python }}" }
      - run: python -m pip wheel --no-deps --config-settings wheel.py-api=cp312 --wheel-dir dist .
      - uses: actions/upload-artifact@v4
        with: { name: "wheels-macos-${{ matrix.python }}", path: dist/*.whl }

  test:
    needs: [linux-and-windows, macos]
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, ubuntu-24.04-arm, windows-2025, macos-14]
        python: ["3.11", "3.13"]
    runs-on: ${{ matrix.system }}
    defaults:
      run: { shell: bash }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: { python-version: "${{ matrix.python }}" }
      - uses: actions/download-artifact@v4
        with: { pattern: wheels-*, merge-multiple: true, path: dist }
      - name: Install the wheel that fits, and then what it depends on
        run: |
          python -m pip download --no-index --no-deps --find-links dist --dest fitting forerun
          python -m pip install fitting/*.whl
      - run: python tests/check_wheel.py HuggingFaceTB/SmolLM2-135M-Instruct
      - name: Run the quick tests
        run: |
          python -m pip install --constraint constraints.txt "$(echo fitting/*.whl)[dev]"
          python -m pip install --constraint constraints.txt --no-deps dflash specforge
          python -m pytest --quick --numprocesses 2

  publish:
    if: github.ref_type == 'tag'
    needs: test
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with: { pattern: wheels-*, merge-multiple: true, path: dist }
      - run: gh release create "$GITHUB_REF_NAME" dist/*.whl --repo "$GITHUB_REPOSITORY" --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}

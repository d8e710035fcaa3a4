name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # Tests of the public data sets skip here, as the repository does not hold them.
  tests:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        python: ["3.11", "3.12", "3.13"]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Run the demo
        run: python start.py demo --no-view
      - name: Test, with the viewer on a virtual display
        if: runner.os == 'Linux'
        run: python start.py test -q
      - name: Test all but the viewer, which needs OpenGL
        if: runner.os != 'Linux'
        run: python start.py test -q --ignore=tests/gui

  checks:
    name: ${{ matrix.check }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        check: [lint, wheels, installs lowest, installs newest, cellpose]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: python -m pip install uv
      - if: matrix.check == 'lint'
        run: uv pip install --system --torch-backend cpu --editable ".[test,lint,docs]"
      - run: bash .ci/${{ matrix.check }}

name: macOS

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        # An M5 has both Metal layers' kernels, where the OS allows them.
        include:
          - { os: macos-15, macos: "15.0", standards: "metal3.1 metal3.2" }
          - { os: macos-26, macos: "26.2", standards: "metal4.0" }
          - { os: xcode-27, macos: "27.0", standards: "metal4.1" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make .venv/with-dev
      - name: Get Apple's compiler
        run: xcrun metal --version || xcodebuild -downloadComponent MetalToolchain
      - name: Compile every emitted kernel with it
        run: .ci/compile-metal ${{ matrix.macos }} ${{ matrix.standards }}
      - run: .venv/bin/steelkit doctor
        if: ${{ !cancelled() }}
      - run: make test
        if: ${{ !cancelled() }}
      - run: make test-sweeps
        if: ${{ !cancelled() }}

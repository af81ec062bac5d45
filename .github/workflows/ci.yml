name: CI
on: [push, pull_request]
permissions:
  contents: read
jobs:
  checks:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm  # Debian, for its arm64 packages and its Chromium
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # the install from git cannot clone a shallow checkout
      - run: git config --global --add safe.directory '*'
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: bash .ci/run

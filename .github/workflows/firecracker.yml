# The conformance suite and the benchmark, on the official Firecracker and real KVM.
name: Firecracker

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

defaults:
  run:
    # Naming the shell turns on pipefail.
    shell: bash

jobs:
  kvm:
    # GitHub's x86-64 Linux runners have KVM. The variable names a runner of your own.
    runs-on: ${{ vars.KVM_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-go@v6
        with:
          go-version: "1.27.3"
          cache-dependency-path: "**/go.sum"
      - name: Require KVM
        run: test -c /dev/kvm || { echo "::error::This runner has no /dev/kvm"; exit 1; }
      - name: Build
        run: make build
      - name: Install Firecracker
        id: install
        run: |
          sudo bin/torpor engine install firecracker
          sudo bin/torpor doctor
      - name: Conformance suite
        # RIG=0 keeps a broken KVM from passing by emulation.
        run: make test-firecracker RIG=0 TESTFLAGS='-timeout 1h'
      - name: Benchmark
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: |
          make -s bench ARGS='--engine firecracker' | tee "$RUNNER_TEMP/bench.txt"
          { echo '```'; cat "$RUNNER_TEMP/bench.txt"; echo '```'; } >>"$GITHUB_STEP_SUMMARY"

name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the CUDA build
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.14
            3.12
            3.11
      - run: .ci/run

  laptop:
    strategy:
      fail-fast: false
      matrix:
        system: [windows-2025, macos-15, macos-15-intel]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install .
      - name: A plain install plans a model and reads a log
        shell: bash
        run: |
          vllm-worker fit HuggingFaceTB/SmolLM2-135M-Instruct --verbose
          vllm-worker deploy HuggingFaceTB/SmolLM2-135M-Instruct --image example/worker:v0.5.0 --dry-run
          echo 'torch.OutOfMemoryError: CUDA out of memory.' | vllm-worker diagnose -
      - name: The others get as far as they can with no account
        shell: bash
        run: |
          (vllm-worker status prod || true) 2>&1 | grep 'RUNPOD_API_KEY is not set'
          (vllm-worker rollback prod || true) 2>&1 | grep 'RUNPOD_API_KEY is not set'
          (vllm-worker smoke 127.0.0.1:9 || true) | grep 'cannot be reached'
          (vllm-worker local || true) 2>&1 | grep 'needs Linux'

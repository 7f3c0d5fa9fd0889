# Every target that needs no GPU, with all its cases. Publishing waits for it.
name: full

on:
  schedule:
    - cron: "43 2 * * 0"
  workflow_dispatch:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    strategy:
      fail-fast: false
      matrix:
        target: [test, test-plain, test-cuda, test-next-cuda, test-next-cpu, test-clients]
        as_root: [false]
        include:
          - { target: test-image, as_root: true }
          - { target: test-volume, as_root: true }
    env:
      TARGET: ${{ matrix.target }}
      FULL: "1"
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
      - name: Allow a network namespace for the coding agents
        if: matrix.target == 'test-clients'
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - if: ${{ !matrix.as_root }}
        run: make "$TARGET"
      - if: matrix.as_root
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq buildah bubblewrap libfuse3-dev fuse3
          sudo env "PATH=$PATH" make "$TARGET" FULL=1

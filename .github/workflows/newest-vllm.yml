# Tries the newest vLLM release if no image has it yet. The run's summary names the features that stepped aside.
name: newest vLLM

on:
  schedule:
    - cron: "17 5 * * 1,4"
  workflow_dispatch:
    inputs:
      version:
        description: A release to try in place of the newest

permissions:
  contents: read

jobs:
  try:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - name: Make room for the CUDA build
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.14
            3.11
      - name: Find the release
        id: release
        env:
          ASKED: ${{ inputs.version }}
        run: |
          make .venv/installed
          newest=$(echo vllm | .venv/bin/uv pip compile - --quiet --no-deps --no-header --no-annotate --python-version 3.14)
          version=${ASKED:-${newest#vllm==}}
          if [ -n "$ASKED" ] || [ "$version" != "$(jq --raw-output .vllm src/vllm_worker/config/image_next.json)" ]; then
            echo "version=$version" >> "$GITHUB_OUTPUT"
          fi
      - name: Start it on the null GPU, plain and with features
        if: steps.release.outputs.version
        env:
          NEXT_VLLM: ${{ steps.release.outputs.version }}
        run: make try-next | tee report.txt
      - name: Report
        if: always() && steps.release.outputs.version
        env:
          NEXT_VLLM: ${{ steps.release.outputs.version }}
        run: |
          {
            echo "## vLLM $NEXT_VLLM"
            grep -oE "The feature [a-z_]+ steps aside: [^.]*" report.txt | sort -u | sed 's/^/- /' || echo "No feature stepped aside."
            grep -E "^(FAILED|ERROR) |passed|failed" report.txt | sed 's/^/    /' || true
          } >> "$GITHUB_STEP_SUMMARY"

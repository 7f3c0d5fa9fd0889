"""The RunPod entry point. `runpod.serverless.start` is called in vllm_worker/serving/sdk.py."""

import sys

from vllm_worker.cli import main

if __name__ == "__main__":
    sys.exit(main(["serve", *sys.argv[1:]]))

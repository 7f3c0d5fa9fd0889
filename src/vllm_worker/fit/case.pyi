from vllm_worker.plan.setup import Setup

Case = Setup

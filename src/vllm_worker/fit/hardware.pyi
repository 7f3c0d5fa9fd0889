from vllm_worker.plan.hardware import *  # noqa: F403

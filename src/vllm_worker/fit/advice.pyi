from vllm_worker.plan.setup import Setup
from vllm_worker.plan.verdict import Plan

def advised_plan(case: Setup) -> Plan: ...

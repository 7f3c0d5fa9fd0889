from vllm_worker.diagnosis.pasted_log import diagnose_log as diagnose_log

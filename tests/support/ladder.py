from vllm_worker.startup.ladder import FailedStart, after_failed_starts
from vllm_worker.startup.precautions import FEATURES_CHOICE, Precautions


def attempts_while(failure, chosen=(FEATURES_CHOICE,)):
    """Gives the precautions of each attempt of a start that always fails so."""
    failed = [FailedStart(Precautions(), failure)]
    while following := after_failed_starts(failed, chosen):
        failed.append(FailedStart(following, failure))
    return [start.precautions for start in failed]

"""From what vLLM raises at a start to what the next attempt is given. The figures are made up."""

import pytest

from tests.support.ladder import attempts_while
from vllm_worker.config import images
from vllm_worker.engine.diagnosis import remedies
from vllm_worker.engine.diagnosis.causes import Evidence, diagnose_death, stalled_start, start_timeout_s
from vllm_worker.engine.diagnosis.pasted_log import diagnose_log
from vllm_worker.engine.diagnosis.remedies import CurrentSettings
from vllm_worker.startup.ladder import after_death
from vllm_worker.startup.precautions import Precautions

TWO_CARDS = {"tensor_parallel_size": 2}
OVERFLOW = (
    "Error in function 'aligned_alloc' at /include/flashinfer/allocator.h:49: Buffer overflow when allocating memory "
    "for batch_prefill_tmp_v with size 600000000 and alignment 16, but only 413138944 bytes available"
)
CAUSES = [
    ("", "ValueError: max_num_seqs (1024) exceeds available Mamba cache blocks (415).", "MAX_NUM_SEQS=415"),
    (
        "",
        "ValueError: max_tokens_per_mm_item (2496) is larger than max_num_batched_tokens (2048).",
        "MAX_NUM_BATCHED_TOKENS=2496",
    ),
    ("", "RuntimeError: NCCL error: unhandled system error", "NCCL_P2P_DISABLE=1"),
    ("", "RuntimeError: transport/nvls.cc:254 NCCL WARN Cuda failure 401", "NCCL_NVLS_ENABLE=0"),
    ("", "RuntimeError: Error while creating shared memory segment /dev/shm/nccl-a", "NCCL_SHM_DISABLE=1"),
    (
        "",
        "RuntimeError: Failed: Cuda error /csrc/custom_all_reduce.cuh:164 'invalid argument'",
        "DISABLE_CUSTOM_ALL_REDUCE=true",
    ),
    ("__init__ rendezvous", "RuntimeError: CUDA driver error: invalid argument", "VLLM_ALLREDUCE_USE_SYMM_MEM=0"),
    ("", "RuntimeError: Assertion error (/deepgemm-src/csrc/apis/layout.hpp:60): Unknown", "VLLM_USE_DEEP_GEMM=0"),
    ("", f"RuntimeError: {OVERFLOW}", "VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE=1200000000"),
    ("flashinfer_sample build", "RuntimeError: Ninja build failed.", "VLLM_USE_FLASHINFER_SAMPLER=0"),
    ("flashinfer_autotune run", "IndexError: list index out of range", "ENABLE_FLASHINFER_AUTOTUNE=false"),
    ("", "AssertionError: Expected tensors only, but got: <class 'int'>", "VLLM_DISABLE_COMPILE_CACHE=1"),
    ("", "InductorError: LoweringException: no lowering", "ENFORCE_EAGER=true"),
    (
        "call_trtllm_fused_allreduce_norm",
        "RuntimeError: It is odd",
        'COMPILATION_CONFIG={"pass_config":{"fuse_allreduce_rms":false}}',
    ),
]
each_cause = pytest.mark.parametrize(("functions", "error", "cure"), CAUSES, ids=[cure for *_, cure in CAUSES])


def died_of(error, functions="", *, was_ready=False, **settings):
    kind, _, message = error.partition(": ")
    raised = {"chain": [{"types": [kind], "message": message}], "functions": functions.split()}
    return diagnose_death(Evidence(was_ready, [raised]), CurrentSettings(TWO_CARDS, **settings))


@each_cause
def test_the_cure_is_tried_by_the_third_start_and_diagnose_names_it(functions, error, cure):
    variable, _, value = cure.partition("=")
    tried = attempts_while(died_of(error, functions))
    cured = tried[1] if tried[1].cures else tried[2]
    assert (cured.cures[0][variable], cured.is_plain, tried[-1].is_plain) == (value, False, True)
    assert cure in diagnose_log(f"{functions}\n{error}").fix


@each_cause
def test_no_cure_overrides_the_user(functions, error, cure):
    variable = cure.partition("=")[0]
    failure = died_of(error, functions, set_by_the_user=frozenset([variable]))
    assert not [each for each in attempts_while(failure)[-1].cures if variable in each]
    assert cure in failure.fix


def test_a_cure_that_is_in_place_is_not_advised_again():
    failure = died_of(CAUSES[7][1], variables={"VLLM_USE_DEEP_GEMM": "0"})
    assert (failure.cures, failure.fix) == ((), "Set MODEL_NAME to another checkpoint.")


@pytest.mark.parametrize("image", [images.DEFAULT, images.NEXT], ids=lambda image: image.name)
def test_every_cure_that_is_no_variable_of_vllms_or_nccls_is_a_flag(image):
    cures = [each for each in vars(remedies).values() if isinstance(each, remedies.Remedy)]
    flags = {name.lower() for cure in cures for name in cure.sets if not name.startswith(("VLLM_", "NCCL_"))}
    assert flags and flags <= image.flags.keys()


def test_a_workspace_that_overflows_under_a_job_is_enlarged_but_one_nccl_error_costs_no_speed():
    overflow = died_of(f"RuntimeError: {OVERFLOW}", was_ready=True)
    assert after_death(Precautions(), overflow).cures == ({"VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE": "1200000000"},)
    assert after_death(Precautions(), died_of(CAUSES[2][1], was_ready=True)).are_none


@pytest.mark.parametrize(
    ("phase", "now", "timeout_s"),
    [
        ("setup", CurrentSettings(TWO_CARDS), 90),
        ("compile", CurrentSettings(TWO_CARDS), 180),
        ("weights", CurrentSettings(TWO_CARDS), 600),
        ("setup", CurrentSettings({"tensor_parallel_size": 1}), 600),
        ("setup", CurrentSettings(TWO_CARDS, variables=remedies.NO_P2P.sets), 600),
        ("setup", CurrentSettings(TWO_CARDS, set_by_the_user=frozenset(remedies.NO_P2P.sets)), 600),
        ("setup", CurrentSettings(TWO_CARDS, set_by_the_user=frozenset(["VLLM_STARTUP_TIMEOUT"])), 600),
    ],
)
def test_a_hang_is_cut_short_only_while_it_has_a_cure(phase, now, timeout_s):
    assert start_timeout_s(600, phase, now) == timeout_s


def test_the_start_after_a_hang_on_two_cards_has_peer_to_peer_off():
    hang = stalled_start(90, "setup", CurrentSettings(TWO_CARDS), ran_out_of_time=True)
    assert attempts_while(hang)[1].cures == (remedies.NO_P2P.sets,)


@pytest.mark.parametrize(
    ("error", "package", "feature"),
    [
        ("TypeError: It is odd", "vllm", "kv_size"),
        ("RuntimeError: CUDA out of memory", "torch", None),
        ("RuntimeError: Cannot find any model weights", "vllm_worker", "kv_size"),
    ],
)
def test_an_error_that_only_passes_through_a_feature_counts_against_it_if_no_rule_knows_it(error, package, feature):
    kind, _, message = error.partition(": ")
    raised = {"chain": [{"types": [kind], "message": message}], "functions": [], "features": ["kv_size"]}
    assert diagnose_death(Evidence(False, [raised | {"package": package}]), CurrentSettings()).cause.feature == feature


def test_a_fork_that_cannot_use_the_card_or_stands_idle_points_to_that_feature():
    idle = stalled_start(45, "setup", CurrentSettings(), ran_out_of_time=False)
    too_late = died_of("RuntimeError: Cannot re-initialize CUDA in forked subprocess.")
    assert idle.cause.feature == too_late.cause.feature == "fork"

import traceback

from hypothesis import given
from hypothesis import strategies as st

from vllm_worker.engine.log_privacy import Censor

PREFIX = "(APIServer pid=7) ERROR 01-02 03:04:05 [parser.py:2] "
SECRET = "rabiznaZ"[::-1]  # the source near a frame counts as safe


def fail_with(text):
    try:
        raise ValueError(f"The call could not be parsed: {text}")
    except ValueError:
        return traceback.format_exc().splitlines()


def logged(lines, folder=None):
    censor = Censor(folder)
    return [line for line in map(censor.safe, lines) if line is not None]


@given(st.lists(st.sampled_from([SECRET, "\n", " ", ": ", "'", "KeyError: ", "  ", "| "])), st.booleans())
def test_fuzz_an_exception_keeps_its_frames_and_its_own_words(parts, has_prefix):
    lines = [PREFIX * has_prefix + line for line in fail_with(SECRET + "".join(parts))]
    safe = logged(lines)

    assert SECRET not in "".join(safe)
    assert safe[:3] == lines[:3]
    assert safe[3].endswith("ValueError: The call could not be parsed: …")


def test_a_message_is_kept_as_far_as_the_source_has_it(tmp_path):
    (tmp_path / "parser.py").write_text('logger.error(\n    "Failed to advance "\n    "for tokens %s", tokens)\n')
    lines = [PREFIX + text for text in ("Failed to advance for tokens [7, 8]", "Zanzibar", "marmalade")]
    assert logged(lines, tmp_path) == [f"{PREFIX}Failed to advance for tokens …", f"{PREFIX}…"]


def test_what_holds_no_text_is_kept_whole():
    lines = [
        f"{PREFIX}torch.AcceleratorError: CUDA error: an illegal memory access was encountered",
        "(APIServer pid=7) INFO 01-02 03:04:05 [loggers.py:9] Avg prompt throughput: 5.1 tokens/s",
        "host:7:7 [0] NCCL WARN Cuda failure",
    ]
    assert logged(lines) == lines


def test_the_grammar_compilers_own_lines():
    assert logged(["[03:04:05] /project/cpp/grammar_parser.cc:820: Zanzibar", "marmalade"]) == [
        "[03:04:05] /project/cpp/grammar_parser.cc:820: …",
        "…",
    ]


def test_the_sentence_goes_on_after_a_value(tmp_path):
    (tmp_path / "parser.py").write_text('logger.error("%s is no call, so it stays in the content: %s", text, rest)\n')
    lines = [f"{PREFIX}Zanzibar marmalade is no call, so it stays in the content: for breakfast"]
    assert logged(lines, tmp_path) == [f"{PREFIX}… is no call, so it stays in the content: …"]


def test_a_late_compile_is_told_whole():
    line = "(EngineCore pid=7) WARNING 01-02 03:04:05 [jit_monitor.py:140] Triton JIT during inference: _topk_kernel."
    assert logged([line]) == [line]

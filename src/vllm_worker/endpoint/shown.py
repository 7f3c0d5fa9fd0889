"""What a file, a diff or a dry run shows of an endpoint's variables and arguments: only what is known to be safe."""

import re
from dataclasses import dataclass

from vllm_worker.config import images, start_command, worker_vllm
from vllm_worker.config.schema import shipped_schema
from vllm_worker.config.secrets import REFERENCE, is_harmless
from vllm_worker.config.settings import VARIABLES
from vllm_worker.config.values import tidy, unquote, variable_name
from vllm_worker.logs import is_secret_name, looks_secret

EXTRA_ARGS = "VLLM_EXTRA_ARGS"
HIDDEN = "***"
_OF_THE_PLATFORM = """RUNPOD_INIT_TIMEOUT RUNPOD_LOG_LEVEL PORT PORT_HEALTH HEALTH_CHECK_PATH HF_HOME HF_HUB_CACHE
    HF_HUB_OFFLINE PYTORCH_CUDA_ALLOC_CONF"""
_WORD = re.compile(r"""(?:\{\{[^{}]*\}\}|"(?:\\.|[^"\\])*"|'[^']*'|\S)+""")
_FLAG = re.compile(r"--?[A-Za-z][\w.+-]*(?==|$)")
_KEY_FLAG = re.compile(r"--(api|hf)[-_][kt]", re.IGNORECASE)
_PASSWORD_IN_A_URL = re.compile(r"://[^/\s:@]*:[^/\s@]+@")


@dataclass(frozen=True)
class Argument:
    """A flag of `vllm serve` with its values, as it is written."""

    flag: str  # empty for the words before the first flag
    values: tuple[str, ...]
    text: str

    @property
    def setting(self) -> str:
        """vLLM takes any beginning of a flag, and one that gives a key must be known in every spelling."""
        key = _KEY_FLAG.match(self.flag)
        if key:
            return {"api": "API_KEY", "hf": "HF_TOKEN"}[key[1].lower()]
        flag = self.flag.partition(".")[0].replace("_", "-")
        name, _ = shipped_schema().spellings.get(flag, (flag, False))
        return variable_name(name)

    @property
    def gives_a_key(self) -> bool:
        return bool(_KEY_FLAG.match(self.flag))

    @property
    def is_safe(self) -> bool:
        if self.flag:
            return all(_is_safe_value(self.setting, value) for value in self.values)
        words = start_command.vllms_arguments([unquote(value) for value in self.values], shipped_schema())
        return words is not None and all(is_harmless("MODEL_NAME", word) for word in words)


def arguments_in(text: str) -> list[Argument]:
    groups: list[list[str]] = []
    for word in _WORD.findall(text):
        if _FLAG.match(word) or not groups:
            groups.append([])
        groups[-1].append(word)
    return [_argument(words) for words in groups]


def _argument(words: list[str]) -> Argument:
    text = " ".join(words)
    flag = _FLAG.match(text.partition(" ")[0])
    if flag is None:
        return Argument("", tuple(words), text)
    values = [words[0][flag.end() + 1 :], *words[1:]]
    return Argument(flag[0], tuple(value for value in values if value not in ("", "\\")), text)


def _is_safe_value(name: str, text: str) -> bool:
    is_only_a_reference = not tidy({name: REFERENCE.sub("", text)})
    return is_only_a_reference or (_is_known(name) and is_harmless(name, unquote(text)))


def _is_known(name: str) -> bool:
    is_a_flag = name.lower() in images.DEFAULT.flags or name.lower() in images.NEXT.flags
    is_older = name in worker_vllm.TRANSLATED or name in worker_vllm.FALLBACKS or name in worker_vllm.IGNORED
    is_a_variable = name in VARIABLES or name in shipped_schema().variables or name in _OF_THE_PLATFORM.split()
    return is_a_flag or is_older or is_a_variable


def is_safe(name: str, text: str) -> bool:
    if variable_name(name) == EXTRA_ARGS:
        return all(argument.is_safe for argument in arguments_in(text))
    return _is_safe_value(variable_name(name), text)


def safe_arguments(text: str) -> str:
    """Returns them without those that may hold a secret."""
    arguments = arguments_in(text)
    if all(argument.is_safe for argument in arguments):
        return text
    if not (arguments[0].flag or arguments[0].is_safe):  # it is another program's command
        return ""
    return " ".join(argument.text for argument in arguments if argument.is_safe)


def masked(name: str, text: str) -> str:
    if is_safe(name, text):
        return text
    if variable_name(name) != EXTRA_ARGS or not (arguments_in(text)[0].flag or arguments_in(text)[0].is_safe):
        return HIDDEN
    return " ".join(each.text if each.is_safe else f"{each.flag} {HIDDEN}" for each in arguments_in(text))


def looks_like_a_secret(name: str, text: str) -> bool:
    """An endpoint never loses such a value for a file's lack of it."""
    if not text or REFERENCE.search(text):
        return False
    return is_secret_name(name) or looks_secret(text) or bool(_KEY_FLAG.search(text) or _PASSWORD_IN_A_URL.search(text))

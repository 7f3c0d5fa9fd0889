"""How a model's chats are written, and where a turn ends. Fine-tunes often keep the end token of their base."""

import re
from dataclasses import dataclass
from typing import Any

from vllm_worker.model.shape import Config, text_config
from vllm_worker.model.source import Source, read_json
from vllm_worker.model.tokenizer import QUESTION, rendered

_ANSWER = {"role": "assistant", "content": "ANSWER"}
_SAMPLES = ([QUESTION], [{"role": "system", "content": "SYSTEM"}, QUESTION, _ANSWER, QUESTION])
_MARK = re.compile(r"<[^<>\s]{2,40}>")
_WRITTEN_IN_CODE = ("gpt_oss",)  # vLLM uses no template for it, and <|end|> ends only a part of its turn


@dataclass(frozen=True)
class TurnEnd:
    """What must stop a reply, beside what the model's own configs name."""

    token_ids: tuple[int, ...] = ()
    text: str | None = None  # a mark that takes several tokens


def end_token_ids(source: Source, config: Config) -> list[int]:
    """As in vLLM and Transformers, config.json counts only where there is no generation_config.json."""
    holder = read_json(source, "generation_config.json") or text_config(config) | config
    stated = holder.get("eos_token_id")
    return [each for each in (stated if isinstance(stated, list) else [stated]) if isinstance(each, int)]


def turn_end(template: str | None, tokenizer: Source, stop_ids: list[int], model_type: str = "") -> TurnEnd:
    """Returns nothing more for a model whose template ends a turn with a token that stops it already."""
    if not template or model_type in _WRITTEN_IN_CODE:
        return TurnEnd()
    tokens = special_tokens(tokenizer)
    conversation = rendered(template, [QUESTION, _ANSWER], add_generation_prompt=False, **tokens) or ""
    _, answer, ending = conversation.rpartition(_ANSWER["content"])
    ending = ending.strip()
    if not (answer and ending) or (tokens["eos_token"] and tokens["eos_token"] in ending):
        return TurnEnd()

    added = added_tokens(tokenizer)
    in_the_ending = sorted(
        (text for text in added if text.strip() and text in ending), key=lambda text: (ending.index(text), -len(text))
    )
    if any(added[text] in stop_ids for text in in_the_ending):
        return TurnEnd()
    if in_the_ending and ending.startswith(in_the_ending[0]):
        return TurnEnd(token_ids=(added[in_the_ending[0]],))
    return TurnEnd(text=ending if _MARK.fullmatch(ending) else None)


def why_another_format(
    adapter: Source, template: str | None, served: Source, served_template: str | None
) -> str | None:
    """Compares what two templates write, as trainers save the same one in other words."""
    if template is None:
        return None
    for messages in _SAMPLES:
        ours = rendered(served_template or "", messages, add_generation_prompt=True, **special_tokens(served))
        tokens = special_tokens(adapter if "tokenizer_config.json" in adapter.files else served)
        if rendered(template, messages, add_generation_prompt=True, **tokens) != ours:
            return "it was trained with another chat template than the endpoint's"
    return None


def special_tokens(tokenizer: Source) -> dict[str, str]:
    config = read_json(tokenizer, "tokenizer_config.json")
    return {name: _text_of(config.get(name)) for name in ("bos_token", "eos_token")}


def _text_of(token: Any) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""


def added_tokens(tokenizer: Source) -> dict[str, int]:
    """Returns their ids. From version 5 on, Transformers lists them only in tokenizer.json, which is large."""
    by_id = read_json(tokenizer, "tokenizer_config.json").get("added_tokens_decoder")
    if isinstance(by_id, dict) and by_id:
        return {_text_of(token): int(number) for number, token in by_id.items() if number.isdecimal()}
    listed = read_json(tokenizer, "tokenizer.json").get("added_tokens") or ()
    return {_text_of(token): token["id"] for token in listed if isinstance(token, dict) and "id" in token}

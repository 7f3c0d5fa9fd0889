"""Everything that the environment asks for, validated together."""

import json
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from vllm_worker.config import front_end, start_command, vllm_variables, worker_vllm
from vllm_worker.config.access import unresolved_secrets
from vllm_worker.config.baked import contradictions, read_baked
from vllm_worker.config.flag_reader import read_config_file, read_extra_args
from vllm_worker.config.flags import AUTO, Options, is_reserved, parse_option
from vllm_worker.config.references import NamedAdapter, Reference, parse_adapters, parse_reference
from vllm_worker.config.schema import Schema, shipped_schema
from vllm_worker.config.settings import VARIABLES, Settings, bad_value, read_settings
from vllm_worker.config.template import find_template, is_path, read_chat_template
from vllm_worker.config.values import (
    closest,
    parse_choice,
    parse_keys,
    parse_list,
    tidy,
    unquote,
    variable_name,
)
from vllm_worker.failures import Problem, invalid_config, quoted, since_0_5

T = TypeVar("T")

_READ_FIRST = ("ENGINE_PYTHON", "VLLM_CONFIG_FILE", "VLLM_EXTRA_ARGS", "BAKED_MODEL_DIR")
_SOURCES_OF_FLAGS = ("VLLM_CONFIG_FILE", "VLLM_EXTRA_ARGS", "the start command")
_SPECULATIVE_SHORTHANDS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
# Names that people try, and that look too little like the right ones for a guess.
_OTHER_WORDS = {
    **dict.fromkeys(("TOOL_PARSER", "TOOLS_PARSER", "FUNCTION_CALL_PARSER"), "TOOL_CALL_PARSER"),
    **dict.fromkeys(("MODEL_ID", "MODEL_PATH", "HF_MODEL"), "MODEL_NAME"),
    **dict.fromkeys(("CONTEXT_LENGTH", "MAX_CONTEXT_LENGTH", "MAX_SEQ_LEN"), "MAX_MODEL_LEN"),
    **dict.fromkeys(("HUGGINGFACE_TOKEN", "HF_API_KEY", "HF_ACCESS_TOKEN"), "HF_TOKEN"),
    "TP_SIZE": "TENSOR_PARALLEL_SIZE",
}
# Without one of these, a worker would serve strangers, other weights or other prompts.
_TOO_MUCH_TO_MISS = re.compile(r"API_KEY|\w+_REVISION|CUSTOM_CHAT_TEMPLATE|BASE_MODEL_NAME")
_NO_DRAFT_MODEL = (None, "ngram", "[ngram]", "ngram_gpu", "suffix", "mtp", "extract_hidden_states")
_ONLY_ON_THE_WORKER = ("examples/", "./examples/", "/vllm-workspace/", "/runpod-volume/", "template_")


@dataclass(frozen=True, kw_only=True)
class Deployment:
    settings: Settings
    env: dict[str, str]  # tidied, under today's names
    model: Reference
    base: Reference | None  # of an adapter in `model`, if a setting names it
    tokenizer: Reference | None
    draft: Reference | None
    adapters: list[NamedAdapter]
    served_names: list[str]
    options: Options
    raw_arguments: list[str]
    notes: list[str]
    reasoning_tokens: dict[str, list[str]]  # of the parsers that it may get
    is_baked: bool

    @property
    def references(self) -> list[Reference]:
        named = [self.model, self.base, self.tokenizer, self.draft, *(adapter.reference for adapter in self.adapters)]
        return [reference for reference in named if reference]


def worker_settings(environ: Mapping[str, str], schema: Schema | None = None) -> Settings:
    """Reads the settings even where read_deployment would refuse them: the worker needs them to report it."""
    return read_settings(all_variables(environ, schema))[0]


def all_variables(environ: Mapping[str, str], schema: Schema | None = None) -> dict[str, str]:
    """Returns the settings of every source as variables, unchecked."""
    reader = _Reader(schema or shipped_schema())
    reader.gather(environ, baked=True)
    return reader.env


def read_deployment(environ: Mapping[str, str], schema: Schema, *, baked: bool = True) -> Deployment:
    reader = _Reader(schema)
    reader.gather(environ, baked)
    settings, bad_settings = read_settings(reader.env)
    reader.problems += bad_settings
    reader.judge_near_misses(settings)
    reader.notes += front_end.notes_on(reader.env, over_http=settings.worker_mode == "http")
    options = reader.options(settings)
    model = reader.model(settings)
    base = reader.pinned("BASE_MODEL_NAME", "BASE_MODEL_REVISION")
    tokenizer = reader.pinned("TOKENIZER_NAME", "TOKENIZER_REVISION")
    if model and not tokenizer and reader.env.get("TOKENIZER_REVISION"):
        tokenizer = replace(model, revision=reader.env["TOKENIZER_REVISION"], variable="TOKENIZER_NAME")
    draft = reader.draft(options)
    adapters = reader.parse("LORA_MODULES", parse_adapters) or []
    if adapters or settings.lora_sources:
        options["enable_lora"] = True  # forms send false, and nobody names adapters to leave them unserved
    reader.check_vllms_variables()
    reader.check_hub([model, base, tokenizer, draft])
    names = reader.parse("OPENAI_SERVED_MODEL_NAME_OVERRIDE", parse_list)
    if reader.problems or model is None:
        raise invalid_config(reader.problems)
    # What the user typed comes first; the bare repo id works too.
    typed = dict.fromkeys([reader.env["MODEL_NAME"], model.label])
    asked = options.get("reasoning_parser")
    return Deployment(
        settings=settings,
        env=reader.env,
        model=model,
        base=base,
        tokenizer=tokenizer,
        draft=draft,
        adapters=adapters,
        served_names=names or list(typed),
        options=options,
        raw_arguments=reader.raw,
        notes=reader.notes,
        reasoning_tokens={
            parser: tokens for parser, tokens in schema.reasoning_tokens.items() if asked in (parser, AUTO)
        },
        is_baked=reader.is_baked,
    )


class _Reader:
    """Collects problems rather than stopping at the first."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        self.env: dict[str, str] = {}
        self.api_keys: list[str] = []  # beside that of the variable
        self.raw: list[str] = []
        self.notes: list[str] = []
        self.problems: list[Problem] = []
        self.near_misses: dict[str, str] = {}  # the setting that each name seems to mean
        self.is_baked = False

    def gather(self, environ: Mapping[str, str], baked: bool) -> None:
        """Later sources win: config file, variables, start command, extra arguments, baked model."""
        tidied = tidy(environ) | self._choices_of_none(environ)
        command = environ.get(start_command.VARIABLE, "")
        self.problems += unresolved_secrets(tidied)
        tidied.pop(start_command.VARIABLE, None)
        if tidied.keys() >= {"API_KEY", "VLLM_API_KEY"}:
            self.api_keys += parse_keys(tidied["VLLM_API_KEY"])
        variables = self._modernize(tidied)
        first, _ = read_settings(variables)
        self._find_near_misses(variables)
        if first.vllm_config_file:
            self._add_flags(*read_config_file(first.vllm_config_file, self.schema), "VLLM_CONFIG_FILE")
        self.env |= variables
        self._add_start_command(command)
        if first.vllm_extra_args:
            from_args, raw, problems = read_extra_args(environ.get("VLLM_EXTRA_ARGS", ""), self.schema)
            if problems or not from_args:  # perhaps the whole value was quoted
                from_args, raw, problems = read_extra_args(first.vllm_extra_args, self.schema)
            self.raw += raw
            self._add_flags(from_args, problems, "VLLM_EXTRA_ARGS")
        if self.api_keys:  # the keys of every source work, so that adding one locks no caller out
            self.env["API_KEY"] = json.dumps([*parse_keys(self.env.get("API_KEY", "")), *self.api_keys])
        if baked:
            self._add_baked(first.baked_model_dir)

    def _add_baked(self, baked_dir: Path) -> None:
        fixed = read_baked(baked_dir)
        if fixed:
            self.is_baked = True
            self.problems += contradictions(self.env, fixed, baked_dir)
            self.env.pop("MODEL_REVISION", None)  # it can only be another name of the baked one
            self.env |= fixed

    def _choices_of_none(self, environ: Mapping[str, str]) -> dict[str, str]:
        """For most variables, none means unset."""
        names = [variable_name(name) for name, text in environ.items() if unquote(text).lower() == "none"]
        flags = self.schema.flags
        return {name: "none" for name in names if name.lower() in flags and "none" in flags[name.lower()].choices}

    def _add_start_command(self, command: str) -> None:
        try:
            words = shlex.split(command)
        except ValueError:
            words = ["sh"]  # only a shell could make sense of it
        arguments = start_command.vllms_arguments(words, self.schema)
        if arguments is None:
            first_word = words[0].partition("=")[0]  # the others may hold a key
            self.notes.append(
                f"Ignoring the start command, which begins with {quoted(first_word)}: only flags of vllm serve are "
                "read there. Clear it in the endpoint's settings."
            )
            return
        before = dict(self.env)
        variables, self.raw, problems = read_extra_args(shlex.join(arguments), self.schema, "the start command")
        self._add_flags(variables, problems, "the start command")
        overruled = [name for name, text in before.items() if self.env.get(name) != text]
        if overruled:
            self.notes.append(f"The start command overrules {', '.join(overruled)}.")

    def _modernize(self, env: dict[str, str], *, from_form: bool = True) -> dict[str, str]:
        result = worker_vllm.modernize(env, from_form=from_form)
        self.problems += result.problems
        if result.ignored:
            self.notes.append(f"Ignoring settings that no longer have an effect: {', '.join(result.ignored)}.")
        return result.env

    def _add_flags(self, variables: dict[str, str], problems: list[Problem], source: str) -> None:
        self.problems += problems
        keys = parse_keys(variables.get("API_KEY", ""))
        self.api_keys += keys
        owned = [name for name in variables if name in ("HOST", "PORT", "CONFIG")]
        if owned:
            self.notes.append(f"Ignoring {', '.join(owned)} in {source}: the worker listens on HTTP_HOST and PORT.")
        late = [name for name in variables if name in _READ_FIRST]
        if late:
            self.notes.append(f"Ignoring {', '.join(late)} in {source}: it must be an environment variable.")
        flags = {name: text for name, text in variables.items() if name not in (*owned, *late, "API_KEY")}
        for name, text in self._modernize(flags, from_form=False).items():
            flag = self.schema.flags.get(name.lower())
            if not tidy({name: text}) and not (flag and text in flag.choices):  # "none" is a choice of several flags
                self.env.pop(name, None)
            else:
                self.env[name] = text

    def _known(self) -> set[str]:
        return {name.upper() for name in self.schema.flags if not is_reserved(name)} | VARIABLES

    def _find_near_misses(self, env: Mapping[str, str]) -> None:
        known = self._known()
        for name in sorted(env.keys() - known):
            bare = name.removeprefix("VLLM_")
            guess = bare if bare in known - {"PORT"} else _OTHER_WORDS.get(name) or closest(name, known, cutoff=0.87)
            if guess and not is_reserved(name.lower()):
                self.near_misses[name] = worker_vllm.FALLBACKS.get(guess, guess)

    def judge_near_misses(self, settings: Settings) -> None:
        for name, meant in self.near_misses.items():
            message = f"{quoted(name)} is not a setting. Did you mean {meant}?"
            has_no_effect = meant == "API_KEY" and settings.worker_mode != "http"
            if _TOO_MUCH_TO_MISS.fullmatch(meant) and meant not in self.env and not has_no_effect:
                self.problems.append(Problem(name, message, since_0_5(f"Rename it to {meant}, or remove it.")))
            else:
                self.notes.append(message)

    def parse(self, variable: str, parse: Callable[[str], T]) -> T | None:
        if variable not in self.env:
            return None
        try:
            return parse(self.env[variable])
        except ValueError as expected:
            self.problems.append(bad_value(variable, self.env[variable], expected))
            return None

    def check_vllms_variables(self) -> None:
        for name in sorted(self.env.keys() & self.schema.variables.keys() - VARIABLES):
            kind = self.schema.variables[name]
            try:
                vllm_variables.respelled(kind, self.env[name])
            except ValueError as expected:
                problem = bad_value(name, self.env[name], expected)
                if kind in (vllm_variables.LENIENT_SWITCH, vllm_variables.LENIENT_WORD):
                    self.notes.append(f"{problem.message} vLLM takes it for false.")
                else:
                    self.problems.append(problem)

    def check_hub(self, references: list[Reference | None]) -> None:
        names_a_repo = any(each and not each.is_path and not each.in_object_store for each in references)
        if names_a_repo and front_end.is_on(self.env, "VLLM_USE_MODELSCOPE"):
            message = "VLLM_USE_MODELSCOPE is on, but the worker downloads only from the Hugging Face Hub."
            fix = "Unset it, or put the model on a volume and set MODEL_NAME to that folder."
            self.problems.append(Problem("VLLM_USE_MODELSCOPE", message, fix))

    def options(self, settings: Settings) -> Options:
        options: Options = {}
        for name, flag in self.schema.flags.items():
            if not is_reserved(name) and name not in ("lora_modules", "tokenizer_revision"):
                value = self.parse(name.upper(), partial(parse_option, name, flag))
                if value is not None:
                    options[name] = value
        self._check_parser(options, "tool_call_parser", self.schema.tool_parsers, "tool_parser_plugin")
        self._check_parser(options, "reasoning_parser", self.schema.reasoning_parsers, "reasoning_parser_plugin")
        for flag_name, key in _SPECULATIVE_SHORTHANDS.items():
            if flag_name in options:
                options["speculative_config"] = options.get("speculative_config", {}) | {key: options.pop(flag_name)}
        if not settings.enable_thinking:  # templates have one name or the other for it
            stated = options.get("default_chat_template_kwargs", {})
            options["default_chat_template_kwargs"] = {"enable_thinking": False, "thinking": False} | stated
        if settings.custom_chat_template:
            options |= self._chat_template(settings.custom_chat_template)
        return options

    def _check_parser(self, options: Options, name: str, known: frozenset[str], plugin: str) -> None:
        if name in options and known and plugin not in options:
            options[name] = self.parse(name.upper(), partial(parse_choice, choices=[AUTO, *sorted(known)]))
        if str(options.get(name)).lower() == AUTO:
            options[name] = AUTO

    def _chat_template(self, value: str) -> Options:
        folders = self.schema.template_folders
        may_be_there = self.schema.is_elsewhere and is_path(value) and value.startswith(_ONLY_ON_THE_WORKER)
        if may_be_there and not find_template(value, folders):
            self.notes.append(f"The chat template {quoted(value)} is not on this machine; the worker will look for it.")
            return {}
        template, problems = read_chat_template(value, folders)
        self.problems += problems
        return {"chat_template": template}

    def model(self, settings: Settings) -> Reference | None:
        if settings.model_name is None:
            typed = [name for name, meant in self.near_misses.items() if meant == "MODEL_NAME"]
            hints = "".join(f" {quoted(name)} is not a setting. Did you mean MODEL_NAME?" for name in typed)
            fix = "Set MODEL_NAME to a Hugging Face repo id, such as Qwen/Qwen3-8B, or to a folder."
            may_name_it = any(problem.variable in _SOURCES_OF_FLAGS for problem in self.problems)
            if not may_name_it:
                self.problems.insert(0, Problem("MODEL_NAME", f"MODEL_NAME is not set.{hints}", fix))
        model = self.pinned("MODEL_NAME", "MODEL_REVISION")
        return model and replace(model, gguf_file=settings.gguf_file or model.gguf_file)

    def pinned(self, variable: str, revision_variable: str) -> Reference | None:
        reference = self.parse(variable, lambda text: parse_reference(text, variable))
        revision = self.env.get(revision_variable)
        if reference is None or revision is None or (revision == "main" and reference.revision):
            return reference
        if reference.revision not in (None, revision):
            message = f"{variable} pins {quoted(reference.revision)}, but {revision_variable} is {quoted(revision)}."
            self.problems.append(Problem(revision_variable, message, "Keep one of the two pins."))
        return replace(reference, revision=revision)

    def draft(self, options: Options) -> Reference | None:
        config = options.get("speculative_config", {})
        if config.get("method") == "custom_class" or config.get("model") in _NO_DRAFT_MODEL:
            return None
        try:
            reference = parse_reference(str(config["model"]), "SPECULATIVE_CONFIG")
        except ValueError as expected:
            self.problems.append(bad_value("SPECULATIVE_MODEL", config["model"], expected))
            return None
        return replace(reference, revision=config.get("revision") or reference.revision)

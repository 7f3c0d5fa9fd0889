"""Everything that the environment asks for, validated together."""

import json
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from vllm_worker.config import front_end, start_command, vllm_variables, worker_vllm
from vllm_worker.config.flags import AUTO, Options, is_reserved, parse_option
from vllm_worker.config.references import Adapter, Reference, parse_adapters, parse_reference
from vllm_worker.config.schema import Schema, shipped_schema
from vllm_worker.config.settings import VARIABLES, Settings, bad_value, read_settings
from vllm_worker.config.sources import read_baked, read_config_file, read_extra_args
from vllm_worker.config.template import find_template, is_path, read_chat_template
from vllm_worker.config.values import closest, parse_choice, parse_keys, parse_list, tidy, unquote, variable_name
from vllm_worker.failures import Problem, invalid_config, quoted

T = TypeVar("T")

_READ_FIRST = ("ENGINE_PYTHON", "VLLM_CONFIG_FILE", "VLLM_EXTRA_ARGS", "BAKED_MODEL_DIR")
_SPECULATIVE_SHORTHANDS = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
# Names that people try, and that look too little like the right ones for a guess.
_OTHER_WORDS = {
    **dict.fromkeys(("TOOL_PARSER", "TOOLS_PARSER", "FUNCTION_CALL_PARSER"), "TOOL_CALL_PARSER"),
    **dict.fromkeys(("MODEL_ID", "MODEL_PATH", "HF_MODEL"), "MODEL_NAME"),
    **dict.fromkeys(("CONTEXT_LENGTH", "MAX_CONTEXT_LENGTH", "MAX_SEQ_LEN"), "MAX_MODEL_LEN"),
    **dict.fromkeys(("HUGGINGFACE_TOKEN", "HF_API_KEY", "HF_ACCESS_TOKEN"), "HF_TOKEN"),
    "TP_SIZE": "TENSOR_PARALLEL_SIZE",
}
_NO_DRAFT_MODEL = (None, "ngram", "[ngram]", "ngram_gpu", "suffix", "mtp", "extract_hidden_states")
_ONLY_ON_THE_WORKER = ("examples/", "./examples/", "/vllm-workspace/", "/runpod-volume/", "template_")


@dataclass(frozen=True)
class Deployment:
    settings: Settings
    env: dict[str, str]  # tidied, under today's names
    model: Reference
    tokenizer: Reference | None
    draft: Reference | None
    adapters: list[Adapter]
    served_names: list[str]
    options: Options
    raw_arguments: list[str]
    notes: list[str]
    reasoning_tokens: dict[str, list[str]] = field(default_factory=dict)  # of the parsers that it may get

    @property
    def references(self) -> list[Reference]:
        named = [self.model, self.tokenizer, self.draft, *(adapter.reference for adapter in self.adapters)]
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
    reader.notes += front_end.notes_on(reader.env, over_http=settings.worker_mode == "http")
    options = reader.options(settings)
    model = reader.model(settings)
    tokenizer = reader.pinned("TOKENIZER_NAME", "TOKENIZER_REVISION")
    if model and not tokenizer and reader.env.get("TOKENIZER_REVISION"):
        tokenizer = replace(model, revision=reader.env["TOKENIZER_REVISION"], variable="TOKENIZER_NAME")
    draft = reader.draft(options)
    adapters = reader.parse("LORA_MODULES", parse_adapters) or []
    if adapters or settings.lora_sources:
        options["enable_lora"] = True  # forms send false, and nobody names adapters to leave them unserved
    reader.check_vllms_variables()
    reader.check_hub([model, tokenizer, draft])
    names = reader.parse("OPENAI_SERVED_MODEL_NAME_OVERRIDE", parse_list)
    if reader.problems or model is None:
        raise invalid_config(reader.problems)
    # What the user typed comes first; the bare repo id works too.
    typed = dict.fromkeys([reader.env["MODEL_NAME"], model.name])
    asked = options.get("reasoning_parser")
    tokens = {parser: needed for parser, needed in schema.reasoning_tokens.items() if asked in (parser, AUTO)}
    names = names or list(typed)
    return Deployment(
        settings, reader.env, model, tokenizer, draft, adapters, names, options, reader.raw, reader.notes, tokens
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

    def gather(self, environ: Mapping[str, str], baked: bool) -> None:
        """Later sources win: config file, variables, start command, extra arguments, baked model."""
        tidied = tidy(environ) | self._choices_of_none(environ)
        command = environ.get(start_command.VARIABLE, "")
        tidied.pop(start_command.VARIABLE, None)
        if tidied.keys() >= {"API_KEY", "VLLM_API_KEY"}:
            self.api_keys += parse_keys(tidied["VLLM_API_KEY"])
        variables = self._modernize(tidied)
        first, _ = read_settings(variables)
        self._note_near_misses(variables)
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
        fixed = read_baked(first.baked_model_dir) if baked else {}
        if fixed:
            self.notes.append(f"Serving the model baked into the image, {quoted(fixed.get('MODEL_NAME'), 200)}.")
            if self.env.get("MODEL_NAME") != fixed.get("MODEL_NAME"):
                self.env.pop("MODEL_REVISION", None)  # the pin of another model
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
        if "API_KEY" in variables and not keys:
            self.notes.append(f"The api-key in {source} is empty. Unless API_KEY is set, anyone can call HTTP mode.")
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

    def _note_near_misses(self, env: Mapping[str, str]) -> None:
        known = self._known()
        for name in sorted(env.keys() - known):
            bare = name.removeprefix("VLLM_")
            guess = bare if bare in known - {"PORT"} else _OTHER_WORDS.get(name) or closest(name, known, cutoff=0.87)
            if guess and not is_reserved(name.lower()):
                self.notes.append(f"{quoted(name)} is not a setting. Did you mean {guess}?")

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
            hints = "".join(f" {note}" for note in self.notes if "Did you mean MODEL_NAME" in note)
            fix = "Set MODEL_NAME to a Hugging Face repo id, such as Qwen/Qwen3-8B, or to a folder."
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

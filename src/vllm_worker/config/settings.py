"""The worker's own variables. The settings reference and the Hub form are generated from this model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import Field, SecretStr, ValidationError, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from vllm_worker.config.features import parse_features
from vllm_worker.config.secrets import has_a_credential, may_hold_a_secret
from vllm_worker.config.values import parse_bool, parse_choice, parse_float, parse_int, parse_keys
from vllm_worker.failures import Problem, quoted


def _setting(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(frozen=True, extra="ignore", protected_namespaces=())

    model_name: str | None = _setting(
        None, "A model or a LoRA adapter: a Hugging Face repo, a folder of one, its URL, or a folder on the worker."
    )
    hf_token: SecretStr | None = _setting(None, "A Hugging Face token, for gated and private models.")
    model_revision: str | None = _setting(None, "The branch, tag or commit to serve.")
    base_model_name: str | None = _setting(
        None, "The base of the adapter in MODEL_NAME, if its own files name none that can be had, or another is wanted."
    )
    base_model_revision: str | None = _setting(None, "The branch, tag or commit of that adapter's base.")
    enable_thinking: bool = _setting(
        True, "false has a model that can think answer at once, unless a request asks otherwise."
    )
    tokenizer_name: str | None = _setting(None, "A repo id or folder whose tokenizer replaces the model's own.")
    gguf_file: str | None = _setting(None, "Which GGUF file to serve: its name, or its quant such as Q4_K_M.")
    openai_served_model_name_override: str | None = _setting(
        None, "The name that callers use for the model, or several between commas."
    )
    custom_chat_template: str | None = _setting(None, "A Jinja chat template, or the path of one.")
    lora_modules: str | None = _setting(
        None, "LoRA adapters to serve: name=repo pairs between commas, or JSON objects with name and path."
    )
    lora_sources: str | None = _setting(
        None, "Folders and Hub owners, between commas, from which a request's model may load an adapter."
    )
    lora_wait_timeout: float = _setting(
        60, "Seconds that a job waits for its adapter to be fetched, before it fails as retryable.", gt=0
    )
    lora_recheck_interval: float = _setting(
        60, "Seconds after which a request has the worker look whether its adapter has changed or gone.", gt=0
    )
    base_path: Path | None = _setting(
        None, "Where models and compile caches are kept. The image sets /runpod-volume, the network volume."
    )
    fit_check: Literal["enforce", "warn"] = _setting(
        "enforce", "Set to warn to start even when the checks before the download say that it will fail."
    )
    start_mode: Literal["auto", "throughput", "fast"] = _setting(
        "auto",
        "fast starts sooner, as it does not compile the model. throughput generates a little faster. auto chooses.",
    )
    use_all_gpus: bool = _setting(
        True, "Spread the model over all of the worker's GPUs when TENSOR_PARALLEL_SIZE is unset or 1."
    )
    vllm_extra_args: str | None = _setting(None, "Further flags, as for vllm serve. They win over variables.")
    vllm_config_file: Path | None = _setting(None, "A YAML file of vLLM flags. Variables win over it.")

    max_concurrency: int | None = _setting(
        None, "Jobs that one worker runs at once. Unset, it follows from the size of the KV cache.", ge=1
    )
    default_max_tokens: int = _setting(1024, "Longest reply to a prompt or messages job that names no length.", ge=1)
    openai_default_max_tokens: int | None = _setting(
        None, "The same for OpenAI chat and completions. Unset, chat has no limit and completions stop at 16.", ge=1
    )
    raw_openai_output: bool = _setting(
        True, "Stream OpenAI routes as SSE text, which RunPod's gateway needs; false gives parsed chunks."
    )
    plain_stream_format: Literal["objects", "sse"] = _setting(
        "objects", "Whether prompt and messages jobs stream as JSON objects or as SSE text."
    )
    allow_embedding_token_ids: bool = _setting(
        False, "The token ids that are sent to /v1/embeddings are this model's own, and not OpenAI's."
    )
    truncate_long_inputs: bool = _setting(
        False, "Cut an input of an embedder, a reranker or a classifier to the context, rather than refuse its batch."
    )
    ignored_request_fields: str | None = _setting(
        None, "Fields of a request, between commas, that are dropped though vLLM does not know them. * drops all such."
    )
    request_timeout: float = _setting(3600, "Seconds after which a job fails as request_timeout.", gt=0)

    max_job_replays: int = _setting(
        2, "How often a job is run again after the engine dies under it, not counting runs that narrow a search.", ge=0
    )
    max_engine_restarts: int = _setting(5, "Engine restarts within ten minutes before the worker exits.", ge=0)
    engine_stall_timeout: float = _setting(
        120, "Seconds without an engine step, with work pending, that count as a hang.", gt=0
    )
    vllm_startup_timeout: float = _setting(
        600, "Seconds without progress after which a download or a start is given up. Unset, less on serverless.", gt=0
    )
    shutdown_grace_period: float = _setting(20, "Seconds that jobs in hand get to finish after SIGTERM.", ge=0)

    max_request_bytes: int = _setting(32_000_000, "Largest request, as JSON.", ge=1)
    max_result_bytes: int = _setting(
        10_000_000, "Largest result of a queued job. RunPod takes 10 MB from /run and 20 MB from /runsync.", ge=1
    )
    max_choices: int = _setting(128, "Largest n.", ge=1)
    max_prompts: int = _setting(2048, "Most prompts, inputs or documents in one request, each counted n times.", ge=1)
    max_items: int = _setting(4096, "Most entries of one list in a request, such as messages or content parts.", ge=1)
    max_vocabulary_items: int = _setting(300_000, "Most entries of logit_bias and of allowed_token_ids.", ge=1)
    max_json_depth: int = _setting(100, "Most levels of nesting in a request.", ge=1, le=250)
    max_stop_characters: int = _setting(16_000, "Most characters of a request's stop strings or bad words.", ge=1)
    vllm_max_stop_token_ids: int = _setting(128, "Most entries of stop_token_ids.", ge=1)
    max_schema_nodes: int = _setting(100_000, "Most entries of a request's JSON schemas or tools.", ge=1)
    max_grammar_characters: int = _setting(200_000, "Longest grammar or regular expression.", ge=1)
    max_grammar_ms_per_token: float = _setting(
        250, "Most CPU time that a grammar may keep taking for each token. All other requests wait for it.", gt=0
    )
    max_tokenize_characters: int = _setting(
        1_000_000, "Longest text to tokenize, unless 8 for each token of the context are more.", ge=1
    )
    max_request_pixels: int = _setting(100_000_000, "Most pixels of all the images of one request.", ge=1)
    max_media_urls: int = _setting(256, "Most media URLs in one request.", ge=1)
    max_media_clips: int = _setting(16, "Most audio and video clips in one request.", ge=1)
    max_media_bytes: int = _setting(64_000_000, "Most bytes fetched from the media URLs of one request.", ge=1)
    allow_private_media_urls: bool = _setting(False, "Fetch media from private and loopback addresses too.")

    vllm_media_url_allow_redirects: bool = _setting(True, "Follow a media URL's redirects, checking each address.")
    vllm_media_fetch_max_retries: int = _setting(3, "Tries of a media URL whose host fails for the moment.", ge=1)
    vllm_image_fetch_timeout: float = _setting(30, "Seconds for one try of an image's URL.", gt=0)
    vllm_audio_fetch_timeout: float = _setting(30, "The same for audio.", gt=0)
    vllm_video_fetch_timeout: float = _setting(30, "The same for video.", gt=0)
    worker_mode: Literal["queue", "http"] = _setting(
        "queue", "queue takes RunPod jobs; http serves a load-balancing endpoint or a Pod."
    )
    http_host: str = _setting("127.0.0.1", "The address that HTTP mode binds. The image sets 0.0.0.0.")
    port: int = _setting(8000, "The port of HTTP mode. The image sets 80.", ge=1, le=65535)
    port_health: int | None = _setting(None, "A second port that answers only the health check.", ge=1, le=65535)
    health_check_path: str = _setting("/ping", "The path of the health check.", pattern=r"^/[\w/.-]*$")
    max_queued_requests: int = _setting(
        256, "Requests that may wait in HTTP mode, beyond those that run. More are answered with 429.", ge=0
    )
    client_stall_timeout: float = _setting(
        60, "Seconds for which a caller of HTTP mode may stop sending or reading, before it is cut off.", gt=0
    )
    api_key: SecretStr | None = _setting(
        None, "A key that callers of HTTP mode must present, or a JSON array of several."
    )
    allow_no_api_key: bool = _setting(
        False, "Serve HTTP with no key on an address that is not loopback. A serverless worker needs neither."
    )

    log_format: Literal["text", "json"] = _setting("text", "json makes every line of the log one object.")
    engine_python: str | None = _setting(None, "The interpreter that has vLLM. Unset, the worker finds it.")
    engine_features: str = _setting(
        "all", "What the worker adds inside vLLM: all, none for plain vLLM, names between commas, or -name to drop one."
    )
    engine_start_method: Literal["fork", "spawn"] = _setting(
        "fork", "spawn drops the feature fork, so that every process imports vLLM by itself."
    )
    baked_model_dir: Path = _setting(
        Path("/baked-model"), "Where vllm-worker bake puts a model, and where it is sought."
    )

    @property
    def api_keys(self) -> list[str]:
        return parse_keys(self.api_key.get_secret_value()) if self.api_key else []

    @property
    def features(self) -> tuple[str, ...]:
        """Returns those that are asked for. The engine reports which of them are on."""
        asked = parse_features(self.engine_features)
        return tuple(name for name in asked if name != "fork" or self.engine_start_method == "fork")

    @field_validator("engine_features")
    @classmethod
    def _check_features(cls, text: str) -> str:
        parse_features(text)
        return text

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return (init_settings,)  # the environment comes in tidied, through read_settings

    @field_validator("*", mode="before")
    @classmethod
    def _parse_text(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, str):
            return value
        annotation = cls.model_fields[str(info.field_name)].annotation
        if get_origin(annotation) is Literal:
            return parse_choice(value, get_args(annotation))
        kind = (get_args(annotation) or (annotation,))[0]
        return _PARSERS[kind](value) if kind in _PARSERS else value


_PARSERS: dict[Any, Any] = {bool: parse_bool, int: parse_int, float: parse_float}
VARIABLES = frozenset(name.upper() for name in Settings.model_fields)
# A form sends 0 for a number left blank, and these have no meaning at 0.
_ZERO_IS_UNSET = {
    name.upper()
    for name, field in Settings.model_fields.items()
    if any(getattr(limit, "ge", None) == 1 or getattr(limit, "gt", None) == 0 for limit in field.metadata)
}


def read_settings(env: Mapping[str, str]) -> tuple[Settings, list[Problem]]:
    """A bad value gives a problem and its default, so that the worker can stay up to report it."""
    given: dict[str, Any] = {
        name.lower(): value
        for name, value in env.items()
        if name in VARIABLES and not (name in _ZERO_IS_UNSET and value == "0")
    }
    try:
        return Settings(**given), []
    except ValidationError as invalid:
        expectations = {str(error["loc"][0]): _expectation(error["msg"]) for error in invalid.errors()}
    problems = [bad_value(name.upper(), given[name], expected) for name, expected in expectations.items()]
    return Settings(**{name: value for name, value in given.items() if name not in expectations}), problems


def _expectation(message: str) -> str:
    return (
        message.removeprefix("Value error, ").removeprefix("Input should be ").replace("String should match", "of the")
    )


def bad_value(variable: str, value: object, expected: object) -> Problem:
    is_hidden = may_hold_a_secret(variable) or has_a_credential(str(value))
    named = variable if is_hidden else f"{variable}={quoted(value)}"
    return Problem(variable, f"{named} is not valid.", f"Set {variable} to {expected}, or unset it.")

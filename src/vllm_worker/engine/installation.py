"""The engine's Python environment: where it is, what it offers, and what its processes inherit."""

import contextlib
import hashlib
import json
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from vllm_worker import __version__
from vllm_worker.config.schema import Schema, parse_schema, shipped_schema
from vllm_worker.config.values import tidy
from vllm_worker.config.vllm_variables import as_vllm_reads_them
from vllm_worker.cores import usable_cores
from vllm_worker.failures import Code, Failure, quoted

LAUNCHER = Path(__file__).parents[1] / "inside" / "launch.py"
_CHECKOUT = Path(__file__).parents[3]
# Credentials, and VLLM_ names that the worker reads itself, has turned into flags, or warns of.
_WITHHELD = re.compile(
    r"RUNPOD_\w*(KEY|SECRET|WEBHOOK)\w*|API_KEY|WORKER_START_COMMAND"
    r"|VLLM_(API_KEY|PORT|BASE_URL|EXTRA_ARGS|CONFIG_FILE|STARTUP_TIMEOUT|ATTENTION_BACKEND|CPU_KVCACHE_SPACE"
    r"|\w+_FETCH_(TIMEOUT|MAX_RETRIES)|MEDIA_(URL_ALLOW_REDIRECTS|CACHE\w*|CONNECTOR)|HTTP_TIMEOUT_KEEP_ALIVE"
    r"|KEEP_ALIVE_ON_ENGINE_DEATH|USE_RUST_FRONTEND)"
)
_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # one machine; otherwise vLLM looks for its address by way of a public one
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "86400",
    "VLLM_ENGINE_READY_TIMEOUT_S": "86400",  # it would end a start that is merely long; ours counts stalls
    "VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0",
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",  # its two helpers would each import torch, at every start
    "PYTHONUNBUFFERED": "1",
}


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vllm-worker"


def default_venv() -> Path:
    """It lies beside the code in a checkout, else in the user's cache."""
    return _CHECKOUT / ".venv-engine" if (_CHECKOUT / "handler.py").exists() else cache_home() / "engine"


@dataclass(frozen=True)
class Installation:
    python: Path  # not resolved: a virtual environment's interpreter is a link

    @classmethod
    def find(cls, environ: Mapping[str, str]) -> "Installation":
        named = tidy(environ).get("ENGINE_PYTHON")
        candidates = [named] if named else _usual_interpreters()
        for candidate in candidates:
            found = shutil.which(candidate)
            if found:
                return cls(Path(found).absolute())
        message = f"ENGINE_PYTHON={quoted(named, 200)} is not a program." if named else "vLLM is not installed."
        fix = "Run vllm-worker install-engine, or set ENGINE_PYTHON to an interpreter that has vLLM."
        raise Failure(Code.INVALID_CONFIG, message, fix)

    @property
    def home(self) -> Path:
        """Holds the schema and vLLM's model-registry cache."""
        prefix = self.python.parents[1]
        beside = prefix / "share" / "vllm-worker"
        if beside.is_dir() or os.access(prefix, os.W_OK):
            return beside
        return cache_home() / hashlib.sha256(bytes(self.python)).hexdigest()[:16]

    @property
    def kernels(self) -> Path:
        """A Triton cache for each GPU architecture."""
        return self.home / "kernels"

    def stored_schema(self) -> Schema | None:
        """Returns None if there is none, or if a package has come, gone or changed its version since."""
        return _read_if_current(self._installed_schema) or _read_if_current(self._later_schema)

    @property
    def is_described(self) -> bool:
        """Says whether an install has described it as it is now."""
        return _read_if_current(self._installed_schema) is not None and self.files_of_a_start.exists()

    @property
    def files_of_a_start(self) -> Path:
        return self.home / "files-of-a-start.json"

    @property
    def _installed_schema(self) -> Path:
        return self.home / f"schema-{__version__}.json"

    @property
    def _later_schema(self) -> Path:
        """A worker that finds other packages than the install did keeps its own schema here."""
        key = hashlib.sha256(f"{self.python} {os.environ.get('PYTHONPATH')}".encode()).hexdigest()[:16]
        return cache_home() / "schemas" / f"{__version__}-{key}.json"

    def describe(self, *, fill_registry_cache: bool = False) -> Schema:
        """Imports vLLM, and needs no GPU. An install also fills the registry cache, and lists what a start reads."""
        path = self._installed_schema if fill_registry_cache else self._later_schema
        path.parent.mkdir(parents=True, exist_ok=True)
        command = self.command("describe", str(path), "yes" if fill_registry_cache else "")
        env = engine_environment(os.environ, None) | {"VLLM_CACHE_ROOT": str(self.home)}
        if not shutil.which("nvidia-smi"):
            env["VLLM_TARGET_DEVICE"] = "cpu"  # without a device, vLLM cannot even build its parser
        done = subprocess.run(command, env=env, capture_output=True, text=True, errors="replace")
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}"
            fix = "Run vllm-worker install-engine, or set ENGINE_PYTHON to an interpreter with vLLM 0.32 or later."
            raise Failure(Code.INVALID_CONFIG, f"{self.python} cannot run vLLM: {quoted(cause, 300)}.", fix)
        if fill_registry_cache:  # without the list, a start is only slower
            subprocess.run(
                self.command("read_ahead", str(self.files_of_a_start), "record"), env=env, capture_output=True
            )
        dump = json.loads(path.read_text())
        dump["package_folders"] = [folder for folder in dump["package_folders"] if Path(folder) not in _python_path()]
        dump["packages"] = _packages_in(dump["package_folders"])
        dump["allowed_plugins"] = env.get("VLLM_PLUGINS")
        path.write_text(json.dumps(dump))
        return parse_schema(json.dumps(dump))

    def command(self, name: str, *arguments: str) -> list[str]:
        return [str(self.python), "-P", str(LAUNCHER), name, *arguments]


def _usual_interpreters() -> list[str]:
    candidates = [str(default_venv() / "bin/python")]
    vllm_command = shutil.which("vllm")
    if vllm_command:
        candidates.append(str(Path(vllm_command).with_name("python3")))
    return candidates


def _read_if_current(path: Path) -> Schema | None:
    with contextlib.suppress(OSError, ValueError, KeyError):
        text = path.read_text()
        dump = json.loads(text)
        has_all_plugins = dump["allowed_plugins"] in (None, tidy(os.environ).get("VLLM_PLUGINS"))
        if has_all_plugins and dump["packages"] == _packages_in(dump["package_folders"]):
            return parse_schema(text)
    return None


def _packages_in(folders: list[str]) -> list[str]:
    """Any of them may be a plugin. The names hold the versions, and listing them takes a few milliseconds."""
    return sorted({info.name for folder in (*map(Path, folders), *_python_path()) for info in folder.glob("*-info")})


def _python_path() -> list[Path]:
    return [Path(entry).absolute() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]


def engine_environment(environ: Mapping[str, str], schema: Schema | None) -> dict[str, str]:
    # vLLM crashes on an empty number, and a token in quotes is a wrong token.
    is_tidied = re.compile(r"(VLLM|NCCL|PYTORCH|HF)_\w+").fullmatch
    env = {name: value for name, value in environ.items() if not is_tidied(name)}
    env |= {name: value for name, value in tidy(environ).items() if is_tidied(name)}
    env = as_vllm_reads_them(env, (schema or shipped_schema()).variables)
    defaults = _DEFAULTS | (_cpu_defaults() if schema and schema.device == "cpu" else {})
    return defaults | {name: value for name, value in env.items() if not _WITHHELD.fullmatch(name.upper())}


def _cpu_defaults() -> dict[str, str]:
    """The model runs inside EngineCore, as it does on one GPU, and one core is left for everything else."""
    return {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "OMP_NUM_THREADS": str(max(1, usable_cores() - 1))}

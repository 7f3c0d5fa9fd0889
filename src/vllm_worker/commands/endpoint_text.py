"""An endpoint's settings in the words of RunPod's console: whole, or old against new. Only safe values are shown."""

from rich.table import Table

from vllm_worker.commands.screen import labelled
from vllm_worker.endpoint.settings import ITS_OWN_MODEL, Endpoint
from vllm_worker.endpoint.shown import EXTRA_ARGS, masked
from vllm_worker.logs import redact

_LONGEST_VALUE = 400  # a chat template can take pages


def in_the_consoles_words(endpoint: Endpoint) -> dict[str, str]:
    """Returns every setting but the name and the variables. One that is not set has an empty text."""
    cuda = ", ".join(endpoint.cuda_versions)
    if endpoint.min_cuda:
        cuda = f"{endpoint.min_cuda} and later"
    scaling = f"a further worker after {endpoint.queue_delay:g} s in the queue"
    if endpoint.request_count:
        scaling = f"a worker for every {endpoint.request_count} requests"
    return {
        "Image": endpoint.image,
        "Registry credential": endpoint.registry,
        "Start command": _shown(EXTRA_ARGS, endpoint.start_command),
        "Endpoint type": "Queue" if endpoint.is_queue else "Load balancer",
        "GPUs per worker": f"{endpoint.gpus} of {', '.join(endpoint.pools)}",
        "GPU types to untick": ", ".join(endpoint.excluded_cards),
        "CUDA versions": cuda,
        "Workers": f"{endpoint.min_workers} active, {endpoint.max_workers} at most",
        "Idle timeout": f"{endpoint.idle_timeout} s" if endpoint.has_idle_timeout else "",
        "Scaling": scaling,
        "Execution timeout": f"{endpoint.execution_timeout:g} s" if endpoint.execution_timeout else "",
        "FlashBoot": endpoint.flashboot,
        "Container disk": f"{endpoint.disk_gb} GB" if endpoint.disk_gb else "",
        "HTTP ports": ", ".join(endpoint.ports),
        "Network volume": ", ".join(endpoint.volumes),
        "Global volume": endpoint.global_volume,
        "Cached model": "that of MODEL_NAME" if endpoint.cached_model == ITS_OWN_MODEL else endpoint.cached_model,
        "Data centres": ", ".join(endpoint.data_centers),
    }


def settings_table(endpoint: Endpoint, *, is_brief: bool = False) -> Table:
    """A brief one leaves out what the console has by default."""
    rows = in_the_consoles_words(endpoint)
    if is_brief:
        usual = in_the_consoles_words(Endpoint())
        rows |= {label: "" for label in ("Endpoint type", "Scaling", "FlashBoot") if rows[label] == usual[label]}
    variables = [_variable(name, text) for name, text in endpoint.env.items()]
    return labelled(rows | {"Variables": "\n".join(variables)}, indent="  ")


def difference(old: Endpoint, new: Endpoint) -> list[str]:
    """Returns a line with - for each old value and one with + for each new one, as a diff has them."""
    lines = []
    before = in_the_consoles_words(old)
    for label, text in in_the_consoles_words(new).items():
        if text != before[label]:
            lines += [f"{sign} {label}: {value}" for sign, value in (("-", before[label]), ("+", text)) if value]
    for name in sorted(old.env.keys() | new.env.keys()):
        if old.env.get(name) == new.env.get(name):
            continue
        if name in old.env:
            lines.append(f"- {_variable(name, old.env[name])}")
        if name in new.env:
            lines.append(f"+ {_variable(name, new.env[name])}")
    return lines


def _variable(name: str, text: str) -> str:
    return f"{name if name.isprintable() else repr(name)}={_shown(name, text)}"


def _shown(name: str, text: str) -> str:
    safe = redact(masked(name, text))
    on_one_line = safe if safe.isprintable() else repr(safe)
    return on_one_line[:_LONGEST_VALUE] + ("..." if len(on_one_line) > _LONGEST_VALUE else "")

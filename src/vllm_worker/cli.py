"""The `vllm-worker` command. It imports only what the chosen command needs."""

import argparse
import contextlib
import importlib
import io
import os
import sys
from collections.abc import Callable, Sequence

from vllm_worker import __version__, lifetime
from vllm_worker.config.values import parse_int

_ON_ANY_SYSTEM = ("fit", "deploy", "status", "rollback", "smoke", "diagnose")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="vllm-worker",
        description="Serve language models with vLLM on RunPod. Settings are environment variables: docs/settings.md.",
    )
    parser.add_argument("--version", action="version", version=f"vllm-worker {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary)

    fit = add("fit", "Plan a model's memory, speed and cost on a GPU, or on all of RunPod's pools. Needs no GPU.")
    _add_plan_flags(fit)
    fit.add_argument("--image", help="plan for this image of the worker (default: the one that the model needs)")
    fit.set_defaults(unset=[])
    fit.add_argument("--verbose", action="store_true", help="also every pool, the memory and the bill's choices")
    fit.add_argument("--json", action="store_true", help="print one JSON object")
    fit.add_argument("--write", metavar="FILE", help="write the recommended endpoint for deploy --file; - prints it")

    deploy = add("deploy", "Create the RunPod endpoint that fit recommends, or change one. Needs RUNPOD_API_KEY.")
    _add_plan_flags(deploy)
    deploy.add_argument("--image", help="this worker's image, with its tag; a new endpoint needs it")
    deploy.add_argument("--file", metavar="FILE", help="an endpoint's YAML file, in place of a model and flags")
    deploy.add_argument("--unset", action="append", default=[], metavar="NAME", help="remove a variable")
    deploy.add_argument("--keep-failed", action="store_true", help="do not take back a release that fails")
    look = _add_release_flags(deploy)
    look.add_argument("--dry-run", action="store_true", help="only print the request's JSON body")
    look.add_argument("--write", metavar="FILE", help="only write the endpoint as a file; - prints it")

    smoke = add("smoke", "Check a deployed endpoint: a job, a stream, a chat, a tool call and a failure.")
    smoke.add_argument("url", metavar="NAME", help="or its id, or a URL")
    smoke.add_argument("--full", action="store_true", help="also one user's speed, 30 long streams, a cancel, a report")
    smoke.add_argument("--key", help="default, for RunPod's own hosts: RUNPOD_API_KEY")
    smoke.add_argument(
        "--timeout", type=_positive, default=900, metavar="SECONDS", help="for each check (default: 900)"
    )

    status = add("status", "Show an endpoint's release, workers, queue and spending. It wakes no worker.")
    status.add_argument("name", metavar="NAME", help="or its id")
    status.add_argument("--json", action="store_true", help="print one JSON object")

    rollback = add("rollback", "Take an endpoint back to the release before its latest.")
    rollback.add_argument("name", metavar="NAME", help="or its id")
    rollback.add_argument("--max-workers", type=_count_or_zero, metavar="N", help="to resume one that is paused")
    _add_release_flags(rollback)

    diagnose = add("diagnose", "Name the cause and the fix from a vLLM log.")
    log = diagnose.add_mutually_exclusive_group(required=True)
    log.add_argument("file", nargs="?", metavar="FILE", help="- is standard input")
    log.add_argument("--endpoint", metavar="NAME", help="or id: read its workers' logs; needs RUNPOD_API_KEY")
    diagnose.add_argument("--json", action="store_true", help="print the failure as JSON")

    local = add("local", "Serve RunPod's client API and /openai/v1 on loopback, with the real worker behind it.")
    local.add_argument("--port", type=_port, default=8000, help="default: 8000; 0 picks a free one")
    local.add_argument("--demo", action="store_true", help="stream one answer once the worker is ready")
    local.add_argument("--verbose", action="store_true", help="show vLLM's own log on a terminal too")

    http = add("http", "Serve plain HTTP, for load-balancing endpoints and Pods.")
    http.add_argument("--host", help="default: HTTP_HOST, else 127.0.0.1")
    http.add_argument("--port", type=_port, help="default: PORT, else 8000; 0 picks a free one")

    serve = add(
        "serve", "Run the worker as the image does; handler.py is this command. It takes flags of vllm serve too."
    )
    serve.add_argument("--test_input", "--test-input", metavar="JSON", help="run one job, print its result and exit")

    install = add("install-engine", "Make the environment that holds vLLM.")
    install.add_argument("--device", choices=("auto", "cpu", "cuda"), default="auto")
    install.add_argument("--wheel", help="a requirement, path or URL to install in place of the pinned vLLM")
    install.add_argument("--existing", action="store_true", help="install nothing; prepare the vLLM at ENGINE_PYTHON")

    bake = add("bake", "Download MODEL_NAME into BAKED_MODEL_DIR, for an image that needs no network.")
    bake.add_argument("--compile-cache", metavar="FOLDER", help="a volume's vllm-cache folder, to take in too")

    kernels = add("build-kernels", "Build vLLM's Triton kernels ahead of the first start. Needs no GPU.")
    kernels.add_argument("--architectures", nargs="+", type=_count, metavar="N", help="such as 89 (default: RunPod's)")
    models = kernels.add_mutually_exclusive_group()
    models.add_argument("--vocabularies", nargs="+", type=_count, metavar="N", help="only dense models of these sizes")
    models.add_argument("--own-model", action="store_true", help="only the baked model, or MODEL_NAME")
    kernels.add_argument("--seconds", type=_positive, default=600, help="stop after this long (default: 600)")

    check = add("check-vllm", "Check another vLLM release against what the worker uses of it.")
    check.add_argument("release", metavar="VERSION_OR_WHEEL")
    return parser


def _add_release_flags(parser: argparse.ArgumentParser) -> argparse._MutuallyExclusiveGroup:
    """Returns the group of the flags that only look."""
    parser.add_argument("--yes", action="store_true", help="do not ask first")
    parser.add_argument("--timeout", type=_positive, metavar="SECONDS", help="how long to wait for the new release")
    look = parser.add_mutually_exclusive_group()
    look.add_argument("--diff", action="store_true", help="only show old against new; exits with 3 if they differ")
    return look


def _add_plan_flags(parser: argparse.ArgumentParser) -> None:
    add: Callable[..., object] = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="a model or an adapter: repo id, URL or folder")
    card = parser.add_mutually_exclusive_group()
    card.add_argument("--gpu", metavar="NAME_OR_POOL", help="such as 4090, H100 or AMPERE_48")
    card.add_argument("--gpu-memory-gib", type=_positive, metavar="GIB", help="the memory that CUDA reports")
    add("--compute-capability", type=_positive, metavar="X.Y", help="with --gpu-memory-gib (default: 8.0)")
    add("--gpus", type=int, choices=range(1, 65), metavar="N", help="GPUs per worker")
    add("--checkpoint-gib", type=_positive, metavar="GIB", help="the weights' size, if they are not there")
    add("--users", type=_count, metavar="N", help="requests under way at once (default: 1)")
    add("--input-tokens", type=_count, metavar="N", help="of a request, such as 4000 or 32k (default: 1000)")
    add("--output-tokens", type=_count, metavar="N", help="of a reply (default: 500)")
    add("--min-tokens-per-s", type=_positive, metavar="N", help="the least speed for each user (default: about 15)")
    add("--max-first-token-s", type=_seconds, metavar="S", help="the longest wait for a first token (default: 10)")
    add("--cached-tokens", type=_count_or_zero, metavar="N", help="of the input: a prefix that is in the cache")
    add("--requests-per-day", type=_count, metavar="N", help="the traffic, for the month's bill")
    add("--hours-per-day", type=_hours, metavar="H", help="in which those requests come (default: 24)")
    add("--env", action="append", default=[], metavar="NAME[=VALUE]", help="a variable; with no value, the shell's")
    add("--live-prices", action="store_true", help="fail rather than fall back on the built-in prices")

    add = parser.add_argument_group("the endpoint").add_argument
    add("--name", help="or its id (default: from the model's name)")
    add("--min-workers", type=_count_or_zero, metavar="N", help="active workers, which are always paid for")
    add("--max-workers", type=_count_or_zero, metavar="N", help="default: as many as the load needs")
    add("--idle-timeout", type=_idle_seconds, metavar="SECONDS", help="a worker's wait for more (default: chosen)")
    add("--flashboot", type=str.lower, choices=("on", "off", "priority"), help="default: on")
    add("--volume", metavar="ID", help="a network or global volume, for models and caches; none detaches it")
    add("--cached-model", action=argparse.BooleanOptionalAction, help="have RunPod keep the model on its hosts")
    add("--registry", metavar="NAME_OR_ID", help="RunPod's credential for a private image; none removes it")


def _count_or_zero(text: str) -> int:
    return 0 if text.strip() == "0" else _count(text)


def _idle_seconds(text: str) -> int:
    seconds = _count(text.strip().removesuffix("s"))
    if seconds > 3600:
        raise argparse.ArgumentTypeError("RunPod allows at most 3600 seconds")
    return seconds


def _seconds(text: str) -> float:
    return _positive(text.strip().removesuffix("s"))


def _hours(text: str) -> float:
    hours = _positive(text.strip().removesuffix("h"))
    if hours > 24:
        raise argparse.ArgumentTypeError("a day has 24 hours")
    return hours


def _count(text: str) -> int:
    with contextlib.suppress(ValueError):
        count = parse_int(text.strip())
        if 0 < count <= 10_000_000:
            return count
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 10,000,000")


def _positive(text: str) -> float:
    try:
        number = float(text)
        if 0 < number < 1e9:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")


def _port(text: str) -> int:
    if text.isdecimal() and int(text) < 2**16:
        return int(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a port")


def main(argv: Sequence[str] | None = None) -> int:
    parser = make_parser()
    args, others = parser.parse_known_args(argv)
    if others and args.command != "serve":
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    if sys.platform != "linux" and args.command not in _ON_ANY_SYSTEM:
        parser.exit(1, f"vllm-worker {args.command} needs Linux. These run here: {', '.join(_ON_ANY_SYSTEM)}.\n")
    args.start_command = others
    if os.getpid() == 1:
        lifetime.leave_an_init_behind()

    from vllm_worker import logs
    from vllm_worker.failures import Failure

    logs.configure()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name or a quote that the terminal cannot show
    try:
        command = importlib.import_module(f"vllm_worker.commands.{args.command.replace('-', '_')}")
        exit_code: int = command.run(args)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `fit | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Failure as failure:
        if args.command in ("serve", "http"):
            logs.log.error("%s", failure.to_text())
        else:
            from vllm_worker.commands.screen import printable

            logs.flush()
            print(printable(failure.to_text()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return exit_code

"""The steps of an image's build: `vllm-worker bake` and `vllm-worker build-kernels`. They need no GPU."""

import json
import os
import shutil
import subprocess
import zipfile
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path

from vllm_worker.config.deployment import read_deployment
from vllm_worker.config.schema import Schema, shipped_schema
from vllm_worker.config.sources import write_baked
from vllm_worker.engine.installation import Installation, engine_environment
from vllm_worker.engine.protocol import KernelOrder
from vllm_worker.failures import Failure, invalid_request
from vllm_worker.model.download import Downloader
from vllm_worker.model.parts import find_parts
from vllm_worker.plan.advice import failure_on_any_card
from vllm_worker.plan.hardware import POOLS
from vllm_worker.plan.setup import Setup
from vllm_worker.startup import kernel_orders
from vllm_worker.startup.compile_cache import FOLDER


def run_bake(args: Namespace) -> int:
    schema = _schema_of_this_image()
    deployment = read_deployment(os.environ, schema, baked=False)
    target = deployment.settings.baked_model_dir
    folder = getattr(args, "compile_cache", None)
    if folder:
        _take_in(Path(folder), target / FOLDER)
    # Not into BASE_PATH: a network volume mounted there would hide it.
    found = find_parts(deployment, roots=[target])
    failure = failure_on_any_card(Setup.of(deployment, found.metadata, POOLS[0].hardware(), schema))
    if failure and deployment.settings.fit_check == "enforce":
        raise replace(failure, fix=f"{failure.fix} The build argument FIT_CHECK=warn bakes it all the same.")
    parts = found.all
    downloader = Downloader([target], deployment.settings.vllm_startup_timeout)
    downloader.check_space(parts)
    for part in parts:
        print(f"{part.source.label} is in {downloader.place_of(part)}")
    write_baked(target, deployment.env)
    return 0


def _schema_of_this_image() -> Schema:
    try:
        installed = Installation.find(os.environ).stored_schema()
    except Failure:
        installed = None
    return installed.as_in_image() if installed else shipped_schema()


def _take_in(cache: Path, target: Path) -> None:
    archives = [path for path in cache.glob("*/*.zip") if zipfile.is_zipfile(path)]
    if not archives:
        raise invalid_request(f"{cache} holds no compile cache.", f"Name a copy of a volume's {FOLDER} folder.")
    for archive in archives:
        (target / archive.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(archive, target / archive.relative_to(cache))
        print(f"The compile cache {archive.relative_to(cache)} is taken in")


def run_build_kernels(args: Namespace) -> int:
    installation = Installation.find(os.environ)
    orders = json.dumps([asdict(order) for order in _orders(args)])
    command = installation.command("features.prebuilt_kernels", str(installation.kernels), orders, str(args.seconds))
    return subprocess.run(command, env=engine_environment(os.environ, None)).returncode


def _orders(args: Namespace) -> list[KernelOrder]:
    architectures = args.architectures or kernel_orders.ARCHITECTURES
    if args.vocabularies:
        return kernel_orders.orders_for_vocabularies(architectures, args.vocabularies)
    if not getattr(args, "own_model", False):
        return kernel_orders.orders_for_the_image(architectures)

    deployment = read_deployment(os.environ, shipped_schema())
    checkpoint = find_parts(deployment, planning_only=True).metadata.checkpoint
    orders = [kernel_orders.order_for(checkpoint, architecture) for architecture in architectures]
    return [order for order in orders if order]

"""`vllm-worker bake`, a step of an image's build. It needs no GPU."""

import os
import shutil
import zipfile
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from vllm_worker.config.baked import write_baked
from vllm_worker.config.deployment import read_deployment
from vllm_worker.config.schema import Schema, shipped_schema
from vllm_worker.engine.installation import Installation
from vllm_worker.failures import Failure, invalid_request
from vllm_worker.fit.advice import failure_on_any_card
from vllm_worker.fit.case import Case
from vllm_worker.fit.hardware import POOLS
from vllm_worker.model.download import Downloader
from vllm_worker.model.parts import find_parts
from vllm_worker.startup.compile_cache import FOLDER


def run(args: Namespace) -> int:
    schema = _schema_of_this_image()
    deployment = read_deployment(os.environ, schema, baked=False)
    target = deployment.settings.baked_model_dir
    if args.compile_cache:
        _take_in(Path(args.compile_cache), target / FOLDER)
    # Not into BASE_PATH: a network volume mounted there would hide it.
    found = find_parts(deployment, roots=[target])
    failure = failure_on_any_card(Case.of(deployment, found.metadata, POOLS[0].hardware(), schema))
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

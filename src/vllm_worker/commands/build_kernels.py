"""`vllm-worker build-kernels`, a step of an image's build. It needs no GPU."""

import json
import os
import subprocess
from argparse import Namespace
from dataclasses import asdict

from vllm_worker.config.deployment import read_deployment
from vllm_worker.config.schema import shipped_schema
from vllm_worker.engine.installation import Installation, engine_environment
from vllm_worker.engine.protocol import KernelOrder
from vllm_worker.model.parts import find_parts
from vllm_worker.startup import kernel_orders


def run(args: Namespace) -> int:
    installation = Installation.find(os.environ)
    orders = json.dumps([asdict(order) for order in _orders(args)])
    command = installation.command("features.prebuilt_kernels", str(installation.kernels), orders, str(args.seconds))
    return subprocess.run(command, env=engine_environment(os.environ, None)).returncode


def _orders(args: Namespace) -> list[KernelOrder]:
    architectures = args.architectures or kernel_orders.ARCHITECTURES
    if args.vocabularies:
        return kernel_orders.orders_for_vocabularies(architectures, args.vocabularies)
    if not args.own_model:
        return kernel_orders.orders_for_the_image(architectures)

    deployment = read_deployment(os.environ, shipped_schema())
    checkpoint = find_parts(deployment, planning_only=True).metadata.checkpoint
    orders = [kernel_orders.order_for(checkpoint, architecture) for architecture in architectures]
    return [order for order in orders if order]

"""Prints the routes of vLLM's app for a model that can do all, with the flags that are given."""

import sys
from typing import get_args

from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.entrypoints.launchers.app import build_app
from vllm.tasks import SupportedTask
from vllm.utils.argparse_utils import FlexibleArgumentParser


class AnyModel:
    """Stands for a config. The routers ask it only whether a model has one score."""

    def __getattr__(self, name):
        return 1 if name == "num_labels" else self

    def get_pooling_task(self, tasks):
        return "classify"


def names_in(literals):
    return [name for each in get_args(literals) for name in ([each] if isinstance(each, str) else names_in(each))]


def paths_in(routes):
    for route in routes:
        included = getattr(route, "original_router", None)
        yield from paths_in(included.routes) if included else [route.path]


parser = ServeSubcommand().subparser_init(FlexibleArgumentParser().add_subparsers())
app = build_app(parser.parse_args(sys.argv[1:]), tuple(names_in(SupportedTask)), AnyModel())
for path in paths_in(app.routes):
    print("ROUTE", path)

"""As TOOL_PARSER_PLUGIN, it makes the CPU build claim breakable graphs, so that the worker proves them."""

from vllm_worker.inside import core

core._breakable_graph_tokens = lambda config: 64

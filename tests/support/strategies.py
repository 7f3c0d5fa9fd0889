"""Inputs for the fuzz tests."""

from hypothesis import strategies as st


def json_values(keys, leaves=None):
    """Any JSON, drawn towards the keys and values that the parser under test knows."""
    scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=12)
    return st.recursive(
        scalars | st.sampled_from(leaves) if leaves else scalars,
        lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(sorted(keys)), inner, max_size=6),
        max_leaves=12,
    )


def text_of(*fragments):
    return st.lists(st.sampled_from(fragments) | st.text(max_size=3), max_size=8).map("".join)

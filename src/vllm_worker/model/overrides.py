"""HF_OVERRIDES, applied to a config."""

from vllm_worker.model.shape import Config, text_config


def apply_overrides(config: Config, overrides: Config) -> Config:
    nested = {
        key: config[key] | value
        for key, value in overrides.items()
        if key.endswith("_config") and isinstance(value, dict) and isinstance(config.get(key), dict)
    }
    return config | overrides | nested


def complete_rope(config: Config, overrides: Config) -> Config:
    """Makes a bare RoPE setting work as it did in older vLLM.

    Today it replaces the model's whole entry, theta included, and YaRN no longer lengthens the context by itself.
    """
    asked = overrides.get("rope_parameters") or overrides.get("rope_scaling")
    if not isinstance(asked, dict):
        return overrides
    text = text_config(config)
    own = text.get("rope_parameters") or text.get("rope_scaling")
    theta = {"rope_theta": text["rope_theta"]} if "rope_theta" in text else {}
    rope = {"rope_type": asked.get("type", "default")} | theta | (own if isinstance(own, dict) else {}) | asked
    completed: Config = {"rope_parameters": rope}
    original = asked.get("original_max_position_embeddings", text.get("max_position_embeddings"))
    if rope["rope_type"] == "yarn" and isinstance(original, int) and isinstance(asked.get("factor"), int | float):
        rope["original_max_position_embeddings"] = original
        completed["max_position_embeddings"] = int(original * asked["factor"])
    others = {key: value for key, value in overrides.items() if key not in ("rope_parameters", "rope_scaling")}
    return ({"text_config": completed} if "text_config" in config else completed) | others

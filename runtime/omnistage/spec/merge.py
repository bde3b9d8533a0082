"""Lays one piece of YAML over another, as `stageDefaults` and `podTemplate` need."""

from typing import Any

# What identifies an item of a list, where that is not its `name`.
_KEYS = {"volumeMounts": "mountPath"}
# An item that names one source is replaced whole: `value` merged with `valueFrom` would be invalid.
_REPLACED_WHOLE = {"env", "volumes"}


def merge(base: Any, patch: Any, field: str = "") -> Any:
    """Maps merge by key and lists of named items by name. Anything else is replaced, and null deletes."""
    if isinstance(base, dict) and isinstance(patch, dict) and field != "disruptionBudget":
        merged = base | {key: merge(base.get(key), value, key) for key, value in patch.items()}
        return {key: value for key, value in merged.items() if value is not None}
    if isinstance(base, list) and isinstance(patch, list):
        key = _KEYS.get(field, "name")
        if all(isinstance(item, dict) and isinstance(item.get(key), str) for item in base + patch):
            items = {item[key]: item for item in base}
            for item in patch:
                items[item[key]] = item if field in _REPLACED_WHOLE else merge(items.get(item[key]), item)
            return list(items.values())
        if field == "tolerations":
            return base + [item for item in patch if item not in base]
    return patch

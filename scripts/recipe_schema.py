"""The JSON Schema of a recipe, as people write one: with short forms, null to unset a key, `extends` and `sweep`."""

import re
from typing import Any

from medkdu.recipe.schema import Config

Node = dict[str, Any]

# YAML 1.1 takes 1e-4 for text, and 007 for a number.
_NUMBER_AS_TEXT = {"type": "string", "pattern": r"^[-+]?[0-9.]+([eE][-+]?[0-9]+)?$"}
_SCALAR = {"type": ["string", "number", "boolean"]}
_ONLY_IN_FILES = {
    "extends": {"type": "string", "description": "A shipped recipe or a file to start from."},
    "sweep": {"type": ["object", "null"], "description": "Lists of values under any keys. Every combination is run."},
}


def recipe_schema() -> Node:
    strict = Config.model_json_schema()
    schema = _loosened(strict, strict["$defs"])
    schema["properties"] = _ONLY_IN_FILES | schema["properties"]
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "medkdu recipe", **schema}


def _loosened(node: Node, definitions: Node) -> Node:
    """Sections are written out where they stand."""
    own = definitions[node["$ref"].rpartition("/")[2]] if "$ref" in node else node
    if "properties" in own:
        properties = {name: _key(entry, definitions) for name, entry in own["properties"].items()}
        return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}
    return {"anyOf": _forms(own, definitions)}


def _key(node: Node, definitions: Node) -> Node:
    entry = _loosened(node, definitions)
    if "anyOf" in entry:
        entry["anyOf"] = [*(form for form in entry["anyOf"] if form != {"type": "null"}), {"type": "null"}]
    return {"description": _plain(node["description"]), **entry}


def _forms(node: Node, definitions: Node) -> list[Node]:
    """Return each way in which a value may be written."""
    if "$ref" in node:  # a target or a join, for which a name may stand
        return [_loosened(node, definitions), _SCALAR]
    if "anyOf" in node:
        return [form for option in node["anyOf"] for form in _forms(option, definitions)]
    kind = node.get("type")
    if kind == "array":
        item = _forms(node.get("items") or node.get("prefixItems", [{}])[0], definitions)
        return [{"type": "array", "items": {"anyOf": item}}, *item, {"type": "string"}]
    if kind == "object":
        return [{"type": ["object", "array", "string"]}]
    if kind in ("integer", "number"):
        return [{key: value for key, value in node.items() if key == "type" or "imum" in key}, _NUMBER_AS_TEXT]
    if "enum" in node or "const" in node:
        return [{"enum": node.get("enum") or [node["const"]]}]
    return [{"type": kind}] if kind in ("boolean", "null") else [_SCALAR]


def _plain(description: str) -> str:
    return re.sub(r"\[([^]]+)\]\([^)]+\)", r"\1", " ".join(description.split()))

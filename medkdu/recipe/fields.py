"""Field types that take the short forms people write."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, ValidationError, ValidatorFunctionWrapHandler, WrapValidator


def as_list(value: Any) -> Any:
    """`age` and `age,sex` stand for lists."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def as_triple(value: Any) -> Any:
    """One number stands for all three axes."""
    values = as_list(value)
    if len(values) not in (1, 3):
        raise ValueError(f"give one number or three, not {value!r}.")
    return list(values) * 3 if len(values) == 1 else list(values)


def as_groups(value: Any) -> Any:
    """A plain list of names stands for names without other spellings."""
    if isinstance(value, dict):
        return value
    return {str(name): None for name in as_list(value)}


def as_pairs(value: Any) -> Any:
    """A plain list of names pairs each with itself."""
    return value if isinstance(value, dict) else {str(name): name for name in as_list(value)}


def guess_types(value: Any) -> Any:
    """Numbers and booleans out of text, for arguments that no schema describes."""
    if isinstance(value, dict):
        return {key: guess_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [guess_types(item) for item in value]
    if isinstance(value, str):
        if value.lower() in ("true", "false"):
            return value.lower() == "true"
        if re.fullmatch(r"[+-]?\d+", value):
            return int(value)
        if re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", value):
            return float(value)
    return value


def expecting(wanted: str) -> WrapValidator:
    """One plain error for a union, in place of one for each of its members."""

    def check(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"give {wanted}, not {value!r}.") from None

    return WrapValidator(check)


def _as_spellings(value: Any) -> Any:
    # A spelling may hold a comma, so text is not split here.
    return [value] if isinstance(value, str) else as_list(value)


Names = Annotated[tuple[str, ...], BeforeValidator(as_list)]
Spellings = Annotated[tuple[str, ...], BeforeValidator(_as_spellings)]
Groups = Annotated[dict[str, Spellings], BeforeValidator(as_groups)]

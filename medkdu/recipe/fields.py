"""Field types that take the short forms people write."""

import re
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PositiveFloat,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from medkdu.plugins import is_own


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
AtLeastTwo = Annotated[int, Field(ge=2)]
Spacing = Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], BeforeValidator(as_triple)]
# Arguments for a part that no schema describes.
Options = Annotated[dict[str, Any], BeforeValidator(lambda value: guess_types(value or {}))]


def _plain_name(name: Any) -> Any:
    """medkdu's own names may be written in any case, and a user's import path is left as it is."""
    return name.strip().lower() if isinstance(name, str) and not is_own(name) and "/" not in name else name


PartName = Annotated[str, BeforeValidator(_plain_name)]


def _check_channel_names(names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", name):
            raise ValueError(
                f'"{name}" is no name for a channel. Start with a letter, and use letters, digits, - or _.'
            )
    if len({name.casefold() for name in names}) < len(names):
        raise ValueError(f"{', '.join(names)} repeats a name. Give each once.")
    return names


ChannelNames = Annotated[Names, AfterValidator(_check_channel_names)]

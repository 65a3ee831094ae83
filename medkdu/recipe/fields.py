"""What a recipe's sections are built from: their base class, the short forms of values, and validation."""

import re
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
)

from medkdu.errors import did_you_mean, listing, refuse
from medkdu.plugins import is_own

# pydantic's name for the error of a key that the schema does not have.
_UNKNOWN_KEY = "extra_forbidden"


class Section(BaseModel):
    """A frozen group of keys. It refuses any other key, and takes a keyword in any case."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        str_strip_whitespace=True,
        use_attribute_docstrings=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _keywords_in_any_case(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, str):
            return value
        annotation = cls.model_fields[str(info.field_name)].annotation
        word = value.strip().lower()
        return word if word in _keywords(annotation) else value


def _keywords(annotation: Any) -> list[Any]:
    """Return the values of a `Literal`, which may be one member of a union."""
    literals = [part for part in (annotation, *get_args(annotation)) if get_origin(part) is Literal]
    return [word for literal in literals for word in get_args(literal)]


def as_list(value: Any) -> Any:
    """Return a value as a list. `age` and `age,sex` stand for lists."""
    if isinstance(value, str):
        return [part.strip() for part in value.split(",") if part.strip()]
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def as_triple(value: Any) -> Any:
    """Return a value for each of three axes. One number stands for all."""
    values = as_list(value)
    if len(values) not in (1, 3):
        raise ValueError(f"give one number or three, not {value!r}.")
    return list(values) * 3 if len(values) == 1 else list(values)


def as_pairs(value: Any) -> Any:
    """Return a mapping between names. A plain list pairs each name with itself."""
    return value if isinstance(value, dict) else {str(name): name for name in as_list(value)}


def _as_groups(value: Any) -> Any:
    """Return names with their other spellings. In a plain list, no name has any."""
    return value if isinstance(value, dict) else {str(name): None for name in as_list(value)}


def _as_spellings(value: Any) -> Any:
    # A spelling may hold a comma, so text is not split here.
    return [value] if isinstance(value, str) else as_list(value)


def guess_types(value: Any) -> Any:
    """Turn text into numbers and booleans, for arguments that no schema describes."""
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
    """Return a validator that gives one plain error for a union, in place of one for each of its members."""

    def check(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"give {wanted}, not {value!r}.") from None

    return WrapValidator(check)


def _plain_name(name: Any) -> Any:
    """Return one of medkdu's own names in small letters. A user's import path is left as it is."""
    return name.strip().lower() if isinstance(name, str) and not is_own(name) and "/" not in name else name


def _check_channel_names(names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]*", name):
            raise ValueError(
                f'"{name}" is no name for a channel. Start with a letter, and use letters, digits, - or _.'
            )
    if len({name.casefold() for name in names}) < len(names):
        raise ValueError(f"{', '.join(names)} repeats a name. Give each once.")
    return names


Names = Annotated[tuple[str, ...], BeforeValidator(as_list)]
ChannelNames = Annotated[Names, AfterValidator(_check_channel_names)]
PartName = Annotated[str, BeforeValidator(_plain_name)]
Spellings = Annotated[tuple[str, ...], BeforeValidator(_as_spellings)]
Groups = Annotated[dict[str, Spellings], BeforeValidator(_as_groups)]
AtLeastTwo = Annotated[int, Field(ge=2)]
Spacing = Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], BeforeValidator(as_triple)]
# Arguments for a part that no schema describes.
Options = Annotated[dict[str, Any], BeforeValidator(lambda value: guess_types(value or {}))]

S = TypeVar("S", bound=Section)


def validate(schema: type[S], content: dict[str, Any], source: str) -> S:
    """Return the content as a section, or refuse it with every error in the user's terms."""
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        refuse([f"{source}: {_explain(schema, problem)}" for problem in error.errors()])
        raise


def has_unknown_keys(schema: type[Section], content: dict[str, Any]) -> bool:
    try:
        schema.model_validate(content)
    except ValidationError as error:
        return any(problem["type"] == _UNKNOWN_KEY for problem in error.errors())
    return False


def _explain(schema: type[BaseModel], problem: Any) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    if problem["type"] == _UNKNOWN_KEY:
        known = list(_section_at(schema, problem["loc"][:-1]).model_fields)
        hint = did_you_mean(str(problem["loc"][-1]), known)
        return f'unknown key "{key}".{hint} The keys there are: {listing(known, 30)}.'
    if problem["type"] == "missing":
        return f"{key} is missing. Add it."
    if problem["type"] == "value_error":
        error = problem["ctx"]["error"]
        return f"{key}: {error}" if key else str(error)
    wanted = "Input should be `key: value` lines" if problem["type"] == "model_type" else problem["msg"]
    given = "empty" if problem["input"] is None else repr(problem["input"])
    return f"{key} is {given}. {wanted.replace('Input', 'It', 1)}."


def _section_at(schema: type[BaseModel], location: tuple[Any, ...]) -> type[BaseModel]:
    """Return the section that a path of keys leads to. Positions in lists are passed over."""
    for key in location:
        if key in schema.model_fields:
            schema = _section_in(schema.model_fields[key].annotation) or schema
    return schema


def _section_in(annotation: Any) -> type[BaseModel] | None:
    """Return `Target` for `Target`, and also for `tuple[Target, ...]`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    for argument in get_args(annotation):
        section = _section_in(argument)
        if section:
            return section
    return None

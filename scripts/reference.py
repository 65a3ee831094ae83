"""Writes the manual's reference pages and the recipes' JSON Schema from the code: make reference

A test fails while what is committed differs from what this would write.
"""

import inspect
import json
import re
import textwrap
from collections.abc import Iterator
from enum import EnumType
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer
from pydantic import BaseModel
from recipe_schema import recipe_schema

import medkdu
from medkdu.cli import app
from medkdu.recipe.schema import TRAITS, Config

ROOT = Path(__file__).parents[1]
NOTICE = "<!-- Written by `make reference` from the code. Change it there. -->"
# The methods that a user calls or overrides.
METHODS = {"Embedder": ("fit", "transform"), "LeaveSiteOut": ("split",), "Method": ("from_loss",)}
# The keys that most users need, each with a value to try. The key reference starts with them.
COMMON_KEYS = {
    "data.root=scans": "The folder of the scans that are scored.",
    "data.table=labels.csv": "Their [table](data.md#tables), if it is not the only one in that folder.",
    "data.columns.site=hospital": "The column that names each scan's hospital, if it is not called `site`.",
    "data.skip_bad=true": "Leave out the [rows that `check` refuses](data.md#bad-rows), and go on.",
    "pretrain_data.root=BHB": "The folder of a separate cohort to pretrain on.",
    "eval.targets=diagnosis,age": "The columns to predict. With `null`, the encoder is only pretrained.",
    "eval.folds=5": "Group the sites into this many folds. Without it, each site is held out by itself.",
    "eval.label_shares=0.01,0.1": "Also score with [fewer labels](experiments.md#fewer-labels-and-fine-tuning).",
    "eval.save=stack": "The [model to save](experiments.md#the-saved-model). Without it, the training scans decide.",
    "method=simclr": "The [loss to pretrain with](training.md#methods). The paper's is `kdu`.",
    "prior.kind=pca": "The [prior](training.md#priors), which tells the loss which images are alike.",
    "loss.share=auto": "The [kernel's strength](training.md#the-kernels-strength). With `auto`, trials choose it.",
    "model.encoder=resnet50": "The [network](encoders.md#choose-a-network).",
    "model.weights=runs/first": "The [weights to start from](encoders.md): a run, a file or a published model.",
    "image.shape=96": "The size of the network's input. For MRI, set `image.spacing` too, so that the brain fits.",
    "train.epochs=100": "The length of the pretraining. With 0, `model.weights` are scored as they are.",
    "train.batch_size=128": "The number of images in a batch, over all GPUs together.",
    "train.lr=1e-3": "The learning rate.",
    "train.micro_batch=auto": "Encode the batch [in chunks](hardware.md#memory), if it does not fit on the GPU.",
    "seed=1": "The seed for the initial weights, the order of the images and the augmentation.",
}


def generated() -> dict[Path, str]:
    pages = {"commands": commands(), "keys": keys(), "recipes": recipes(), "python": python()}
    files = {ROOT / f"docs/reference/{name}.md": "\n\n".join([NOTICE, *parts]) + "\n" for name, parts in pages.items()}
    schema = json.dumps(recipe_schema(), ensure_ascii=False, indent=1)
    return files | {ROOT / "configs/recipe.schema.json": schema + "\n"}


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(" ".join(cell.split()) for cell in line) + " |" for line in lines)


def commands() -> Iterator[str]:
    listed = (command for command in app.registered_commands if not command.hidden)
    every = {command.name or command.callback.__name__: command for command in listed}
    summaries = {name: command.help or command.callback.__doc__ for name, command in every.items()}
    yield "# Commands"
    yield table(["Command", "Does"], [[f"[`{name}`](#{name})", summary] for name, summary in summaries.items()])
    for name, command in every.items():
        parameters = inspect.signature(command.callback).parameters.values()
        parameters = sorted(parameters, key=lambda each: spelled(each).startswith("--"))
        usage = [spelled(each) if each.default is each.empty else f"[{spelled(each)}]" for each in parameters]
        yield f"## {name}"
        yield summaries[name]
        yield f"```text\n{' '.join(['medkdu', name, *usage])}\n```"
        yield table(["Argument", "Meaning"], [[f"`{spelled(each)}`", meaning(each)] for each in parameters])


def spelled(parameter: inspect.Parameter) -> str:
    kind, about = get_args(parameter.annotation)
    value = (about.metavar or parameter.name.upper()).replace("[", "").replace("]", "")
    if isinstance(about, typer.models.ArgumentInfo):
        return value
    flag = "--" + parameter.name.replace("_", "-")
    return flag if kind is bool else f"{flag} {value}"


def meaning(parameter: inspect.Parameter) -> str:
    kind, about = get_args(parameter.annotation)
    choices = [f"`{each}`" for part in within(kind) if isinstance(part, EnumType) for each in part]
    text = about.help + (f" One of {', '.join(choices)}." if choices else "")
    has_a_default = parameter.default and parameter.default is not parameter.empty
    return f"{text} By default `{parameter.default}`." if has_a_default else text


def keys() -> Iterator[str]:
    header = ["Key", "Default", "Meaning"]
    by_modality = {name: Config(modality=name).model_dump(mode="json") for name in TRAITS if TRAITS[name].has_images}
    yield "# Recipe keys"
    yield (
        "Set a key in a [recipe](../training.md#recipes), or add it to a command as `key=value`. The defaults on this "
        "page apply where the recipe does not set the key."
    )
    yield "## The keys that most users need"
    common = [[f"`{example}`", from_the_reference(text)] for example, text in COMMON_KEYS.items()]
    yield table(["For example", "Meaning"], common)
    yield "To run several values of any key, put `sweep.` before it, as in `sweep.seed=0,1,2`."
    yield "## General keys"
    sections = {name: field for name, field in Config.model_fields.items() if isinstance(field.default, BaseModel)}
    yield table(header, [row(name, Config, by_modality) for name in Config.model_fields if name not in sections])
    for name, field in sections.items():
        yield f"## {name}"
        yield from_the_reference(field.description)
        if name != "pretrain_data":
            defaults = {modality: recipe[name] for modality, recipe in by_modality.items()}
            yield table(header, list(rows(field.annotation, f"{name}.", defaults)))


def rows(section: type[BaseModel], prefix: str, defaults: dict[str, Any]) -> Iterator[list[str]]:
    for name, field in section.model_fields.items():
        yield row(name, section, defaults, prefix)
        for inner in (
            part for part in within(field.annotation) if inspect.isclass(part) and issubclass(part, BaseModel)
        ):
            entry = {tuple: "[]", dict: ".NAME"}.get(get_origin(field.annotation), "")
            yield from rows(inner, f"{prefix}{name}{entry}.", {})


def row(name: str, section: type[BaseModel], defaults: dict[str, Any], prefix: str = "") -> list[str]:
    field = section.model_fields[name]
    values = {modality: shown(own[name]) for modality, own in defaults.items()} or {"": shown(field.default)}
    default = next(iter(values.values()))
    if len(set(values.values())) > 1 and name != "modality":
        default = "<br>".join(f"{modality}: {value}" for modality, value in values.items() if value)
    choices = [word for part in within(field.annotation) if get_origin(part) is Literal for word in get_args(part)]
    listed = f" Choose from {', '.join(f'`{word}`' for word in choices)}." if len(choices) > 1 else ""
    return [f"`{prefix}{name}`", default, from_the_reference(field.description) + listed]


def within(annotation: Any) -> Iterator[Any]:
    yield annotation
    for part in () if get_origin(annotation) is Literal else get_args(annotation):
        yield from within(part)


def shown(value: Any) -> str:
    """Return a default as it is typed on a command line. Of transforms, the names."""
    if isinstance(value, list) and value:
        words = [next(iter(each)) if isinstance(each, dict) else str(each) for each in value]
        return f"`{','.join(words[:1] if len(set(words)) == 1 else words)}`"
    return f"`{json.dumps(value).strip(chr(34))}`" if isinstance(value, str | int | float) else ""


def from_the_reference(description: str) -> str:
    """A key's links count from docs/."""
    return " ".join(description.split()).replace("](", "](../")


def recipes() -> Iterator[str]:
    yield "# Shipped recipes"
    yield "Give a recipe's name to a command, or write it after `extends:` in a recipe of your own."
    texts = dict(sorted((path.stem, path.read_text("utf-8")) for path in ROOT.glob("configs/*.yaml")))
    lines = [[f"[`{name}`](#{name})", text.partition("\n")[0].removeprefix("# ")] for name, text in texts.items()]
    yield table(["Recipe", "What it is for"], lines)
    for name, text in texts.items():
        yield f"## {name}"
        yield f"```yaml\n{text}```"


def python() -> Iterator[str]:
    yield "# Python"
    yield "These names, imported from `medkdu`, are the whole public interface. Submodules are internal."
    yield inspect.getdoc(inspect.getmodule(medkdu.run)).partition("\n\n")[2]
    for name in sorted(medkdu.__all__, key=lambda name: (name[0].isupper(), name)):
        thing = getattr(medkdu, name)
        yield f"## {name}"
        yield from described(name, thing)
        for method in METHODS.get(name, ()):
            yield from described(f"{name}.{method}", getattr(thing, method))


def described(name: str, thing: Any) -> Iterator[str]:
    if not (inspect.isclass(thing) and issubclass(thing, Exception)):
        parameters = [each.replace(annotation=each.empty) for each in inspect.signature(thing).parameters.values()]
        signature = inspect.Signature([each for each in parameters if each.name != "self"])
        call = textwrap.fill(f"medkdu.{name}{signature}", 100, subsequent_indent="    ")
        yield f"```python\n{call}\n```"
    for block in inspect.cleandoc(thing.__doc__ or "").split("\n\n"):
        title, _, body = block.partition("\n")
        if title == "Example:":
            yield f"```pycon\n{textwrap.dedent(body)}\n```"
        elif re.fullmatch(r"\w+:", title):
            entries = re.split(r"\n(?=\S)", textwrap.dedent(body))
            yield title
            yield "\n".join("- " + re.sub(r"^([\w, ]+):", r"`\1`:", " ".join(entry.split())) for entry in entries)
        elif block.startswith("    "):
            language = "pycon" if block.lstrip().startswith(">>>") else "text"
            yield f"```{language}\n{textwrap.dedent(block)}\n```"
        elif block:
            yield block


if __name__ == "__main__":
    for path, text in generated().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, "utf-8")

"""Sentences on a run's data and design, in Markdown. Each key names what its sentences answer."""

from collections.abc import Iterator

from medkdu.recipe.schema import Config
from medkdu.recipe.sections.image import Image
from medkdu.reports.content import CohortFacts, Content
from medkdu.reports.findings import counted, joined
from medkdu.reports.manuscript.formats import markdown_text as plain
from medkdu.reports.manuscript.references import cite
from medkdu.reports.participants import labels_of, size_of


def data_facts(content: Content) -> dict[str, str]:
    config = content.config
    targets = [f"{plain(each.name)} ({each.kind}), in {plain(labels_of(each))}" for each in content.held_out.targets]
    return {
        "cohort": _cohort(content),
        "pretraining_cohort": _pretraining_cohort(content),
        "exclusions": _exclusions(content.cohort),
        "outcomes": f"Scores were taken for {'; '.join(targets)}.",
        "missing": _missing(content),
        "preprocessing": _preprocessing(config) if config else "Scans were prepared as the saved model's were.",
        "partition": _partition(content),
        "external": _external(content),
    }


def _source(cohort: CohortFacts) -> str:
    return "".join(dict.fromkeys(map(cite, cohort.datasets))) or " [AUTHOR: name and cite the source]"


def _cohort(content: Content) -> str:
    simulated = " These data are simulated." if content.results["simulated"] else ""
    return f"The study analysed {size_of(content.cohort)}{_source(content.cohort)}.{simulated}"


def _pretraining_cohort(content: Content) -> str:
    cohort = content.pretraining
    if cohort is None:
        return ""
    text = f"The encoder was pretrained on a separate cohort of {size_of(cohort)}{_source(cohort)}"
    return f"{text}. {_exclusions(cohort)} It was checked for people and images in common with the held-out scans."


def _exclusions(cohort: CohortFacts) -> str:
    if cohort.left_out is None:
        return "[AUTHOR: this run did not count the scans that it left out. Take them from its warnings.]"
    sentences = []
    if cohort.rows_left_out:
        rows = counted(sum(cohort.rows_left_out.values()), "row")
        sentences.append(f"It left out {rows} of the table, with all their scans ({_reasons(cohort.rows_left_out)}).")
    if cohort.left_out:
        count = sum(cohort.left_out.values())
        listed = "scans of the other rows" if cohort.rows_left_out else "listed"
        sentences.append(
            f"Of the {cohort.scans + count:,} {listed}, it left out {count:,} ({_reasons(cohort.left_out)})."
        )
    return " ".join(sentences) or "No listed scan was left out."


def _reasons(counts: dict[str, int]) -> str:
    return "; ".join(f"{plain(reason)}: {count:,}" for reason, count in counts.items())


def _missing(content: Content) -> str:
    text = "A scan that lacked a target's label was left out of that target's fitting and scores."
    if content.config is None:
        return "A scan that lacked a target's label was left out of that target's scores."
    settings = content.config.eval
    if settings.uncertain in ("positive", "negative"):
        text += f" Uncertain findings counted as {settings.uncertain} in training, and were never scored."
    elif settings.uncertain:
        text += " Uncertain findings counted as missing."
    if settings.unmentioned:
        text += f" Unmentioned findings counted as {'missing' if settings.unmentioned == 'ignore' else 'negative'}."
    if content.cohort.covariates or settings.has_features:
        text += " A missing covariate or feature was replaced by the training scans' mean."
    return text


def _preprocessing(config: Config) -> str:
    image, traits = config.image, config.traits
    if not traits.has_images:
        return ""
    if traits.is_volume:
        channels = f" ({joined(list(map(plain, image.channels)))})" if image.channels else ""
        return f"Each scan{channels} was, by itself, {joined(list(_volume_steps(image)))}."
    stored, size = (" × ".join(map(str, shape)) for shape in (image.stored, image.shape))
    step = f"{'squeezed to' if traits.squeezed else 'scaled and cut to its middle'} {stored} pixels"
    if stored != size:
        step += f", of which the middle {size} were scored"
    bits = f" Each was given {image.bits} channels of random bits." if image.bits else ""
    return f"Each image was {step}, and normalised by a fixed mean and standard deviation.{bits}"


def _volume_steps(image: Image) -> Iterator[str]:
    if image.is_registered:
        kind = "an affine" if image.registration == "affine" else "an affine and then a deformable"
        yield f"registered to the MNI152 2009 template{cite('mni152')} by {kind} transform"
    if image.n4:
        yield f"corrected for its bias field with N4{cite('n4')}"
    if image.brain_mask or image.tissues:
        yield f"stripped of any skull with deepbet{cite('deepbet')}"
    flattening = [f"divided by its local tissue intensity over {image.flatten_mm:g} mm"] if image.flatten_mm else []
    if image.tissues:
        yield from flattening
        maps = "modulated tissue maps" if image.modulate else "tissue maps"
        yield f"split by intensity into {maps} ({', '.join(image.tissues)})"
    spacing = " × ".join(f"{size:g}" for size in (image.spacing if len(set(image.spacing)) > 1 else image.spacing[:1]))
    yield f"resampled linearly to {' × '.join(map(str, image.shape))} voxels of {spacing} mm"
    if not image.tissues:
        yield from flattening
    if image.smooth_mm:
        yield f"smoothed with a Gaussian of {image.smooth_mm:g} mm full width at half maximum"
    if image.normalise == "equalise":
        yield "histogram-equalised"
    if image.normalise != "none":
        yield "z-scored"


def _partition(content: Content) -> str:
    folds = counted(len(set(content.held_out.folds)), "fold")
    unseen = "Nothing that was fitted for a fold saw its held-out scans."
    if any("adapted" in score["marks"] for score in content.results["scores"]):
        unseen = (
            "The scores marked as adapted used the held-out site's unlabelled scans to move its features. Nothing else "
            "that was fitted for a fold saw its held-out scans."
        )
    if content.cohort.has_families:
        unseen += " A family's members were held out together, and counted as one subject in weights and intervals."
    labelled = counted(len(content.held_out.ids), "labelled scan")
    return {
        "sites": f"Whole sites were held out, and scored in {folds}. {unseen}",
        "subjects": f"Whole subjects were held out, and scored in {folds}. {unseen}",
        "split": f"A fixed test split, with {labelled}, was held out from all fitting.",
        "external": "A saved model was applied as it was: nothing was fitted, calibrated or chosen on this cohort.",
    }[content.results["protocol"]]


def _external(content: Content) -> str:
    results = content.results
    provenance = results["provenance"]
    if results["shared_sites"]:
        sites = joined(list(map(plain, results["shared_sites"])))
        text = f"Not every site was unseen: the model had been trained on other people's scans from {sites}."
    elif results["protocol"] == "sites":
        text = "Each site was scored by models that were fitted on the other sites."
    elif results["protocol"] == "external":
        text = "The cohort was checked for people, images and sites that the model had been trained on."
    elif content.is_split_by_site:
        text = "No site of the test split had scans in the training split."
    else:
        text = "No site was held out, so the scores do not speak of a new one."
    gaps = provenance.get("audit_gaps") or (provenance.get("start") or {}).get("gaps", ())
    return " ".join([text, *map(plain, gaps)])

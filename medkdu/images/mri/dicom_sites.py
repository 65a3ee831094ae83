"""Names each scan's site by its DICOM tags, for a table that has no column for it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from medkdu.data.assemble import name_sites, site_settings
from medkdu.data.channels import each_file
from medkdu.data.cohort import Cohort
from medkdu.data.reading import read_each
from medkdu.errors import InputError, listing
from medkdu.images.dicom import decoding, open_dicom
from medkdu.images.mri.series import dicom_files
from medkdu.images.mri.volumes import is_series

_HOSPITAL = ("InstitutionName",)
_SCANNER = ("Manufacturer", "ManufacturerModelName", "DeviceSerialNumber")
# What anonymisers leave in a tag.
_BLANKED = re.compile(r"anon\w*|removed|unknown|none|n/?a|de-?identified|x+|[\W_]*", re.IGNORECASE)


def sites_in_tags(paths: Sequence[Path]) -> tuple[list[str], tuple[str, ...]]:
    """Return each scan's site, or "" where it names none, and the tags that were used.

    That is the hospital if any scan names one, and else the scanner. One hospital then has one name in every cohort.
    """
    headers = [{} if isinstance(tags, InputError) else tags for tags in read_each(_tags, paths)]
    keywords = _HOSPITAL if any(keyword in tags for tags in headers for keyword in _HOSPITAL) else _SCANNER
    return [" ".join(tags[keyword] for keyword in keywords if keyword in tags) for tags in headers], keywords


def with_sites_from_tags(cohort: Cohort) -> Cohort:
    """Return the cohort with sites from DICOM, unless its table gives any or its scans name none."""
    if cohort.samples["site"].any() or cohort.data.columns.site:
        return cohort
    sites, keywords = sites_in_tags([each_file(path)[0] for path, _ in cohort.sources()])
    if not any(sites):
        return cohort
    label = site_settings(cohort.data)[0]
    cohort = replace(cohort, samples=cohort.samples.assign(site=sites)).sifted(lambda rest: name_sites(rest, label))
    return cohort.warn(f"The table gives no site, so the sites were taken from DICOM's {listing(keywords)}.")


def _tags(path: Path) -> dict[str, str]:
    if not is_series(path):
        return {}
    files = dicom_files(path) if path.is_dir() else [path]
    if not files:
        return {}
    with decoding(files[0]):
        header = open_dicom(files[0])
        tags = {keyword: str(header.get(keyword) or "").strip() for keyword in (*_HOSPITAL, *_SCANNER)}
    return {keyword: text for keyword, text in tags.items() if not _BLANKED.fullmatch(text)}

"""Samples of several channels, from columns, from file names and from 4D files."""

import shutil
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch
from nibabel.affines import from_matvec
from nibabel.orientations import axcodes2ornt, ornt_transform
from support import build_tiny, editing, run_tiny, save, score, table_of, tiny, write_cohort

from medkdu import InputError
from medkdu.data import sketches
from medkdu.data.cache import prepare, source_keys
from medkdu.data.channels import group_files
from medkdu.data.near_copies import find_near_copies
from medkdu.images.modalities import modality_named
from medkdu.images.mri.regional_volumes import Atlas, regional_features
from medkdu.recipe.data_keys import Data, Image
from medkdu.training.batches import Batches

MRI = modality_named("mri")
BOTH = {"image__channels": "T1w,FLAIR"}


def bids(name, channel):
    return f"sub-{name}/anat/sub-{name}_{channel}.nii.gz"


@pytest.fixture(scope="module")
def clean_root(tmp_path_factory):
    """A BIDS folder whose table lists both channels. Only the FLAIR shows the disease."""
    root = write_cohort(tmp_path_factory.mktemp("data"), effect=0.0)
    flair = write_cohort(tmp_path_factory.mktemp("flair"), effect=4.0, seed=1)
    with editing(root) as table:
        names = table["participant_id"]
        for name, path in zip(names, table.pop("path"), strict=True):
            (root / bids(name, "T1w")).parent.mkdir(parents=True)
            (root / path).rename(root / bids(name, "T1w"))
            save(root / bids(name, "FLAIR"), 50 * nib.load(flair / path).get_fdata(dtype=np.float32))
        table["path_T1w"] = [bids(name, "T1w") for name in names]
        table["FLAIR"] = [bids(name, "FLAIR") for name in names]
    return root


@pytest.fixture
def root(clean_root, tmp_path):
    """A copy that the test may change."""
    return shutil.copytree(clean_root, tmp_path / "data")


def without_columns(root):
    with editing(root) as table:
        del table["path_T1w"]
        table["FLAIR"] = "yes"


def cohort_of(root, **overrides):
    return MRI.load_cohort("data", tiny(root, **(BOTH | overrides)))


def scans_of(root, **overrides):
    return prepare(cohort_of(root, **overrides), MRI, tiny(root, **(BOTH | overrides)))


def as_4d(root, kind):
    """Rewrite the cohort with the volumes FLAIR, unused and T1w in one file a sample, or in one stack."""
    with editing(root) as table:
        samples = []
        for t1, flair in zip(table.pop("path_T1w"), table.pop("FLAIR"), strict=True):
            samples.append([nib.load(root / flair).get_fdata(), np.zeros((8, 8, 8)), nib.load(root / t1).get_fdata()])
        if kind == "stack":
            np.save(root / "stack.npy", np.array(samples, np.float32))
            return {"data__orientation": "RAS", "data__voxel_mm": 2}
        table["path"] = table["participant_id"] + ".nii"
        for path, volumes in zip(table["path"], samples, strict=True):
            voxels = np.stack(volumes, axis=-1).astype(np.float32)
            save(root / path, voxels[:, :, :, None] if kind == "vector" else voxels)
    return {}


def test_each_channel_is_what_it_would_be_alone(clean_root):
    settings = {"image__flatten_mm": 8, "image__normalise": "equalise"}
    both = scans_of(clean_root, **settings).plain(range(36))
    assert tiny(**BOTH).input_shape == both.shape[1:] == (2, 8, 8, 8)
    for position, channel in enumerate(["T1w", "FLAIR"]):
        alone = scans_of(clean_root, **settings, image__channels=channel).plain(range(36))
        assert torch.equal(both[:, [position]], alone)


def test_file_names_and_a_pattern_find_what_the_columns_list(root, clean_root):
    expected = scans_of(clean_root).digests.tolist()
    without_columns(root)
    (root / "derivatives").mkdir()
    shutil.copy(root / bids("p001", "FLAIR"), root / "derivatives/sub-p000_space-T1w_FLAIR.nii.gz")
    assert scans_of(root).digests.tolist() == expected
    assert scans_of(root, data__pattern="sub-*/anat/*_{channel}.nii.gz").digests.tolist() == expected
    (root / "participants.tsv").unlink()
    assert scans_of(root, eval__targets=None).digests.tolist() == expected


@pytest.mark.parametrize("kind", ["4D", "vector", "stack"])
def test_declared_volumes_are_taken_by_name(root, clean_root, kind):
    expected = scans_of(clean_root)
    settings = as_4d(root, kind)
    found = scans_of(root, **settings, data__volumes="FLAIR,unused,T1w")
    assert found.digests.tolist() == expected.digests.tolist()
    with pytest.raises(InputError, match=r"not the 2 volume\(s\) that the recipe declares"):
        scans_of(root, **settings, data__volumes="FLAIR,T1w")
    with pytest.raises(InputError, match=r"data\.volumes=T1w,FLAIR"):
        scans_of(root, **settings)
    with pytest.raises(InputError, match="a time series or a stack"):
        scans_of(root, **settings, image__channels=None)


@pytest.mark.parametrize("in_one_file", [False, True])
def test_the_order_of_channels_counts(root, in_one_file):
    settings = {**as_4d(root, "4D"), "data__volumes": "FLAIR,unused,T1w"} if in_one_file else {}
    first = scans_of(root, **settings)
    second = scans_of(root, **settings, image__channels="FLAIR,T1w")
    assert set(source_keys(first.cohort)).isdisjoint(source_keys(second.cohort))
    assert set(first.digests).isdisjoint(second.digests)
    assert torch.equal(first.plain(range(36)), second.plain(range(36)).flip(1))


def test_each_channel_is_resampled_by_its_own_affine(tmp_path):
    voxels = np.random.default_rng(0).random((8, 8, 8), np.float32)
    first = save(tmp_path / "a.nii", voxels)
    # The same head in a larger box with another middle, stored in another orientation.
    padded = nib.Nifti1Image(np.pad(voxels, [(6, 0), (0, 0), (0, 2)]), from_matvec(2 * np.eye(3), [-12, 0, 0]))
    nib.save(padded.as_reoriented(ornt_transform(axcodes2ornt("RAS"), axcodes2ornt("PIL"))), tmp_path / "b.nii")
    image = Image(channels="a,b", shape=(8, 8, 8), spacing=2)
    prepared = MRI.prepare((first, tmp_path / "b.nii"), -1, Data(), image)
    np.testing.assert_allclose(prepared.image[1], prepared.image[0], atol=1e-5)

    far = save(tmp_path / "far.nii", voxels[::-1], from_matvec(2 * np.eye(3), [90, 0, 0]))
    with pytest.raises(InputError, match=r"far\.nii: 100% .* Register it to the first channel"):
        MRI.prepare((first, far), -1, Data(), image)
    with pytest.raises(InputError, match="a file for each of the channels a, b"):
        MRI.prepare(first, -1, Data(), image)
    with pytest.raises(InputError, match="the channels a and b are the same image"):
        MRI.prepare((first, first), -1, Data(), image)


@pytest.mark.parametrize("channel", ["T1w", "FLAIR"])
@pytest.mark.parametrize("found_by", ["columns", "ids", "names"])
def test_a_missing_channel_is_a_bad_row(root, found_by, channel):
    (root / bids("p003", channel)).unlink()
    if found_by == "ids":
        without_columns(root)
    if found_by == "names":
        (root / "participants.tsv").unlink()
    cohort = cohort_of(root, eval__targets=None)
    (fault,) = cohort.faults
    assert "p003" in fault.text
    assert f"channel {channel}" in fault.text
    assert len(cohort) == 35
    assert all(t1.parent == flair.parent for (t1, flair), _ in cohort.sources())


def test_channels_are_never_paired_across_sessions(root):
    without_columns(root)
    shutil.rmtree(root / "sub-p000")
    visits = {"a": ["run-1_T1w", "run-2_T1w", "FLAIR"], "b": ["run-1_T1w"], "c": ["FLAIR"]}
    visits["d"] = ["run-1_T1w", "run-1_FLAIR", "run-2_FLAIR"]
    for session, endings in visits.items():
        (folder := root / f"sub-p000/ses-{session}/anat").mkdir(parents=True)
        for ending in endings:
            (folder / f"sub-p000_ses-{session}_{ending}.nii.gz").touch()
    cohort = cohort_of(root)
    assert cohort.ids[:4].tolist() == ["p000/ses-a/run-1", "p000/ses-a/run-2", "p000/ses-d/run-1", "p001"]
    assert all(t1.parent == flair.parent for (t1, flair), _ in cohort.sources())
    causes = [fault.text.split(": ")[1].split(" under")[0] for fault in cohort.faults]
    assert causes == [
        '"p000/ses-b/run-1" matches no file of the channel FLAIR',
        '"p000/ses-c" matches no file of the channel T1w',
    ]


def test_cat12s_prefixes_name_channels(tmp_path):
    (tmp_path / "participants.csv").write_text("participant_id,site\nsub-1,a\nsub-2,b\n")
    for name in ("mwp1sub-1", "mwp2sub-1", "mwp1sub-2", "mwp2sub-2", "sub-1", "wp2sub-1"):
        (tmp_path / f"{name}_T1w.nii").touch()
    (first, _), _ = cohort_of(tmp_path, image__channels="mwp2,mwp1").sources()
    assert [path.name for path in first] == ["mwp2sub-1_T1w.nii", "mwp1sub-1_T1w.nii"]


@pytest.mark.parametrize(
    ("channels", "scheme"),
    [
        (["T1w", "FLAIR"], "sub-{n}/anat/sub-{n}_acq-{c}x_{c}.nii.gz"),
        (["GM", "WM"], "sub-{n}_label-{c}_probseg.nii.gz"),
        (["mwp2", "mwp1"], "mri/{c}sub-{n}_T1w.nii"),
        (["t1", "t2"], "{c}/{n}.nii"),
        (["t1", "flair"], "{n}/{c}"),
    ],
)
def test_files_are_paired_by_name_whatever_their_order(channels, scheme):
    samples = [tuple(Path(scheme.format(n=n, c=channel)) for channel in channels) for n in (1, 2, 3)]
    files = [samples[0][1], samples[1][0], samples[1][1], samples[0][0], samples[2][0], Path("other.nii")]
    first, second, incomplete, unnamed = group_files(files, channels)
    assert [first, second] == samples[:2]
    assert f"the channel {channels[1]} has no file" in str(incomplete)
    assert "does not say which channel" in str(unnamed)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"image__channels": "T1w,t1w"}, "repeats a name"),
        ({"image__channels": "1,2"}, "no name for a channel"),
        ({"image__channels": "T1w,T2w"}, "no column lists the files of the channel T2w"),
        ({"image__channels": "PD,T2w"}, "no scans of the channel PD"),
        ({"image__channels": "PD,T2w", "data__pattern": "*/*/*"}, r"Write \{channel\}"),
        ({"image__channels": None, "data__volumes": "gm,wm"}, r"Add image\.channels=gm,wm"),
        ({"data__volumes": "gm,wm"}, r"T1w is not among data\.volumes"),
        ({"modality": "xray", "image__spacing": 1.5}, "is for modality mri"),
    ],
)
def test_a_recipe_that_does_not_fit_is_refused(clean_root, overrides, message):
    with pytest.raises(InputError, match=message):
        cohort_of(clean_root, **overrides)


def test_augmentation_moves_all_channels_alike(root):
    for name in table_of(root)["participant_id"]:  # the two channels are equal once each is z-scored
        scan = nib.load(root / bids(name, "T1w"))
        save(root / bids(name, "FLAIR"), 2 * scan.get_fdata(dtype=np.float32), scan.affine)
    elastic = {"RandomElasticDeformation": {"max_displacement": 1}}
    moves = ["RandomAffine", elastic, "RandomFlip", "Mirror", "Shift", "Crop", "Cutout"]
    scans = scans_of(root)
    views = Batches(scans, 4, 0, 2, MRI.augmentation(tiny(**BOTH, augment=moves))).draw(0, [0, 1])
    assert torch.equal(views[:, :, 0], views[:, :, 1])
    assert not torch.equal(views[:, 0], views[:, 1])


def test_contrast_and_shading_keep_each_channels_own_level(clean_root):
    scans = scans_of(clean_root, image__normalise="none")
    augmentation = MRI.augmentation(tiny(**BOTH, augment="Contrast,Shading"))
    view = Batches(scans, 4, 0, 1, augmentation).draw(0, [0])[0, 0]
    torch.testing.assert_close(torch.std_mean(view, (1, 2, 3)), torch.std_mean(scans[0], (1, 2, 3)))


def test_a_copy_of_one_channel_is_found(root, tmp_path):
    save(root / bids("p030", "FLAIR"), 0.5 * nib.load(root / bids("p000", "FLAIR")).get_fdata(dtype=np.float32))
    scans = scans_of(root)
    assert set(find_near_copies([scans], tmp_path).index) == set(scans.digests[[0, 30]].tolist())
    with pytest.raises(InputError, match="near-copies"):
        build_tiny(root, **BOTH)


def test_three_volumes_are_not_taken_for_red_green_and_blue():
    volumes = np.random.default_rng(0).random((3, 12, 12, 12), np.float32)
    assert np.array_equal(sketches.sketch(volumes), sketches.sketch(volumes[:1]))


def test_regions_are_measured_in_each_channel(clean_root, tmp_path):
    atlas = Atlas(save(tmp_path / "atlas.nii", 1 + (np.indices((8, 8, 8))[0] // 4).astype(np.int16)))

    def regions(channels):
        config = tiny(clean_root, image__channels=channels)
        sources = MRI.load_cohort("data", config).sources()
        return regional_features(np.array([atlas.volumes(*source, config.data, config.image) for source in sources]))

    assert np.array_equal(regions("T1w,FLAIR"), np.hstack([regions("T1w"), regions("FLAIR")]))


@pytest.mark.parametrize("prior", ["vae", "pca"])
def test_a_whole_study_sees_the_second_channel(clean_root, tmp_path, prior):
    atlas = save(tmp_path / "atlas.nii", 1 + (np.indices((8, 8, 8)).min(0) >= 5).astype(np.int16))
    settings = {"prior__kind": prior, "eval__regions": True, "eval__atlas": atlas, "eval__maps": 2}
    quick = {"eval__targets": "diagnosis", "eval__folds": 2, "train__epochs": 1}
    results = run_tiny(clean_root, tmp_path / "run", **BOTH, **settings, **quick)
    assert score(results, "raw", "diagnosis", "auc")["value"] > 0.9
    assert score(results, "regions", "diagnosis", "auc")["value"] > 0.9
    assert (tmp_path / "run/report.html").is_file()

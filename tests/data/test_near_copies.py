"""One image that was saved twice is found, and two that are merely alike are not."""

import io

import heads
import layouts
import nibabel as nib
import numpy as np
import pytest
from nibabel.processing import resample_from_to, resample_to_output
from PIL import Image
from scipy.ndimage import gaussian_filter
from sklearn.neighbors import KNeighborsClassifier
from support import build_tiny, command, editing, run_bare, save, small, table_of, write_cohort

from medkdu import InputError
from medkdu.data import near_copies, sketches
from medkdu.errors import ProblemsError, shareable
from medkdu.images.natural.simulate import photograph
from medkdu.images.xray.simulate import radiograph
from medkdu.recipe.loading import load_recipe
from medkdu.study.build import build_study

BRAINS = {"image__shape": 28, "prior__kind": "pca"}
EQUALISED = {"image__flatten_mm": 8, "image__normalise": "equalise"}


def texture(random, shape, sigma=1.2):
    field = gaussian_filter(random.normal(size=shape), sigma)
    return field / field.std()


def brain(random):
    """Registered and masked. Two of them correlate at over 0.99."""
    shape = (24, 24, 24)
    inside = np.linalg.norm(np.indices(shape) - 11.5, axis=0) < 10
    template = 100 + 15 * texture(np.random.default_rng(0), shape)
    return (inside * (template + 7 * texture(random, shape))).astype(np.float32)


@pytest.fixture
def brains(root):
    random = np.random.default_rng(1)
    for path in table_of(root)["path"]:
        save(root / path, brain(random))
    return root


def copy_scan(root, original, row, change):
    """Put a changed copy of one row's scan in the place of another's."""
    copy = change(nib.load(root / f"scans/p{original:03d}.nii.gz"))
    path = f"scans/copy{row}" + (".mgz" if isinstance(copy, nib.MGHImage) else ".nii.gz")
    nib.save(copy, root / path)
    with editing(root) as table:
        table.loc[row, "path"] = path


def revalued(change):
    return lambda scan: nib.Nifti1Image(change(scan.get_fdata(dtype=np.float32)), scan.affine)


def as_mgh(scan):
    turned = scan.as_reoriented([[2, -1], [0, 1], [1, -1]])
    return nib.MGHImage(np.rint(1.7 * turned.get_fdata()).astype(np.float32), turned.affine)


def padded(scan):
    return resample_from_to(scan, ((28, 24, 26), scan.affine), order=0)


AS_INT16 = revalued(lambda x: (30 * x).astype(np.int16))
CHANGES = {
    "scale": revalued(lambda x: 3.7 * x),
    "offset": revalued(lambda x: 3.7 * x + 20),
    "int16": AS_INT16,
    "uint8": revalued(lambda x: (255 * x / x.max()).astype(np.uint8)),
    "axes": as_mgh,
    "voxel size": lambda scan: resample_to_output(scan, 1, order=3),
    "grid": padded,
}


def pairs_among(images):
    vectors = np.stack([sketches.sketch(image) for image in images])
    is_volume = images[0].ndim == 4
    nuisance = sketches.resampling_effects(images[:6]) if is_volume else np.empty((0, sketches.LENGTH))
    result = near_copies.search(vectors, images[0].shape, nuisance)
    return np.unique(np.sort(result.pairs), axis=0).tolist()


def jpeg(pixels, quality):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=quality)
    return np.asarray(Image.open(buffer))


def radiographs(count):
    random = np.random.default_rng(0)
    return [radiograph(random, random.random(5) < 0.3, 64) for _ in range(count)]


@pytest.mark.parametrize("preparation", [{}, EQUALISED], ids=["zscore", "equalised"])
def test_each_kind_of_copy_at_another_site_is_refused_and_nothing_else(brains, preparation):
    for original, change in enumerate(CHANGES.values()):
        copy_scan(brains, original, 24 + original, change)
    with pytest.raises(ProblemsError) as refusal:
        build_tiny(brains, **BRAINS, **preparation)
    leaks = [problem for problem in refusal.value.problems if problem.kind == "Leaks between folds"]
    found = {tuple(int(where.rpartition(" ")[2]) - 2 for where in leak.rows) for leak in leaks}
    assert found == {(original, 24 + original) for original in range(len(CHANGES))}


def test_the_refusal_names_both_files_the_likeness_and_the_ways_on(root):
    copy_scan(root, 3, 30, AS_INT16)
    named = r"row 5 \(.*p003.nii.gz\), .*row 32 \(.*copy30.nii.gz\): these are near-copies \(likeness 1.00 of 1\)"
    with pytest.raises(InputError, match=rf"(?s){named}.*Keep one.*allow_near_copies=true.*skip_bad=true"):
        build_tiny(root)
    skipped = build_tiny(root, data__skip_bad=True)
    assert set(table_of(root)["participant_id"]) - set(skipped.data.cohort.ids) == {"p003", "p030"}
    assert any("allow_near_copies=true would keep" in warning for warning in skipped.warnings)


@pytest.mark.parametrize("change", [AS_INT16, lambda scan: scan], ids=["near", "identical"])
def test_a_copy_within_one_fold_is_scored_once(root, change):
    copy_scan(root, 3, 7, change)
    study = build_tiny(root)
    assert set(table_of(root)["participant_id"]) - set(study.data.cohort.ids) == {"p007"}
    (warning,) = [warning for warning in study.warnings if "1 row(s) repeat" in warning]
    assert ("p007" in warning, "p007" in shareable(warning)) == (True, False)


def test_a_copy_in_the_pretraining_cohort_is_refused(clean_root, tmp_path):
    healthy = write_cohort(tmp_path / "healthy", {"lake": (12, 0)}, prefix="h", seed=5)
    nib.save(AS_INT16(nib.load(clean_root / "scans/p009.nii.gz")), healthy / "scans/h002.nii.gz")
    with pytest.raises(InputError, match=r"p009.nii.gz.*h002.nii.gz.*near-copies"):
        build_tiny(clean_root, pretrain_data__root=healthy)
    allowed = build_tiny(clean_root, pretrain_data__root=healthy, pretrain_data__allow_near_copies=True)
    assert len(allowed.pretraining.separate) == 12
    assert any("the scores are too high" in warning for warning in allowed.warnings)


def test_a_run_that_was_begun_with_a_near_copy_resumes_when_allowed(root, tmp_path, monkeypatch):
    copy_scan(root, 3, 30, AS_INT16)
    with monkeypatch.context() as patch:
        patch.setattr(near_copies, "_VERSION", "a search that finds nothing")
        patch.setattr(near_copies, "search", lambda *_: near_copies.Search(np.empty((0, 2), int), np.empty(0), 0))
        before = run_bare(root, tmp_path / "run")
    (tmp_path / "run/results.json").unlink()
    with pytest.raises(InputError, match=r"a run was begun with them, set data.allow_near_copies=true"):
        run_bare(root, tmp_path / "run")
    after = run_bare(root, tmp_path / "run", data__allow_near_copies=True)
    assert after["scores"] == before["scores"]
    assert any("the scores are too high" in warning for warning in after["warnings"])
    assert command("run", tmp_path / "run/config.yaml", "--out", tmp_path / "run") == 0


def test_a_persons_rescan_is_no_copy_but_under_another_id_it_is_a_leak(brains):
    noise = np.random.default_rng(2).normal(0, 7, (24, 24, 24)).astype(np.float32)
    copy_scan(brains, 3, 30, revalued(lambda x: x + noise * (x > 0)))
    with pytest.raises(InputError, match="near-copies"):
        build_tiny(brains, **BRAINS)
    with editing(brains) as table:
        table["session"] = "1"
        table.loc[30, ["participant_id", "session"]] = ["p003", "2"]
    assert not any("copies" in x for x in build_tiny(brains, eval__protocol="subjects", **BRAINS).warnings)


def test_stripped_brains_on_a_coarse_grid_are_no_copies_for_their_outline(tmp_path):
    """Two people were registered to one outline, and the others lie as they were scanned."""
    root = heads.write_brains(tmp_path, 8)
    random = np.random.default_rng(0)
    for number in range(2, 8):
        pose = heads.turn(random.uniform(-25, 25, 3))
        heads.write(root / f"s{number}.nii", seed=number, skull=False, spacing=4.0, pose=pose)
    registered = nib.load(root / "s0.nii")
    for number in range(2):
        voxels = registered.get_fdata() * (1 + 0.08 * texture(random, registered.shape))
        save(root / f"s{number}.nii", voxels.astype(np.float32), registered.affine)
    keys = {"eval__targets": "sex", "prior__kind": "pca", "image__shape": 16, "image__spacing": 12}
    scans = build_tiny(root, **keys).data.scans
    assert len(scans) == 8
    assert [0, 1] in pairs_among(list(scans.stored(range(8)).numpy()))  # by their sketches alone

    nib.save(resample_to_output(AS_INT16(nib.load(root / "s0.nii")), 3, order=1), root / "s1.nii")
    with pytest.raises(InputError, match=r"s0.nii.*s1.nii.*near-copies"):
        build_tiny(root, **keys)


def test_a_recompressed_and_resized_radiograph_is_refused(tmp_path):
    root = layouts.write_radiographs(tmp_path / "data")
    for number, pixels in enumerate(radiographs(48)):
        layouts.put(root / f"images/{number}.png", pixels)
    Image.open(root / "images/0.png").resize((96, 96)).save(root / "images/47.png", "JPEG", quality=75)
    with pytest.raises(ProblemsError, match=r"images/0.png.*images/47.png.*near-copies") as refusal:
        build_tiny(**small("xray", root, image__shape=48))
    assert len(refusal.value.problems) == 1


def split_with_copies(root, copies, train=48, test=24):
    """Write pictures with random labels, whose first test images repeat training ones. Every other one is a JPEG."""
    layouts.write_npz(root, train, test)
    arrays = dict(np.load(root / "set.npz"))
    random = np.random.default_rng(0)
    arrays |= {"y_train": random.integers(0, 3, train), "y_test": random.integers(0, 3, test)}
    for row in range(copies):
        arrays["x_test"][row] = arrays["x_train"][row] if row % 2 else jpeg(arrays["x_train"][row], 95)
        arrays["y_test"][row] = arrays["y_train"][row]
    np.savez(root / "set.npz", **arrays)
    return small("natural", root, image__shape=32)


def test_random_labels_score_at_chance_when_half_of_a_test_split_is_copies(tmp_path):
    study = build_tiny(**split_with_copies(tmp_path, 60, train=120, test=120))
    tested, labels = study.data.design.tested, study.data.targets[0].values
    assert (tested.sum(), (~tested).sum()) == (60, 120)
    pixels = study.data.scans.stored(range(len(tested))).flatten(1).numpy()
    nearest = KNeighborsClassifier(1).fit(pixels[~tested], labels[~tested])
    assert nearest.score(pixels[tested], labels[tested]) < 0.5  # with the copies, 0.67 is expected
    assert sum("60 row(s) repeat" in warning for warning in study.warnings) == 1


def test_a_test_split_that_is_mostly_copies_is_refused(tmp_path):
    with pytest.raises(InputError, match="in training and test at once"):
        build_tiny(**split_with_copies(tmp_path, 20))


@pytest.mark.parametrize(
    ("layout", "copies", "scored"), [("cifar100", 10, 100), ("cifar100", 20, 80), ("auto", 1, 100), ("auto", 3, 97)]
)
def test_a_published_split_is_scored_whole_with_as_many_copies_as_it_is_known_to_have(tmp_path, layout, copies, scored):
    study = build_tiny(**split_with_copies(tmp_path, copies, test=100), data__layout=layout)
    assert len(study.data.tested) == scored
    assert any("is scored whole" in warning for warning in study.warnings) == (scored == 100)


def test_pictures_in_folds_keep_one_of_each_copy(tmp_path):
    study = build_tiny(**split_with_copies(tmp_path, 10), eval__protocol="subjects")
    assert len(study.data.tested) == 48 + 24 - 10


def test_a_published_splits_test_images_may_not_be_pretrained_on(tmp_path):
    keys = split_with_copies(tmp_path / "data", 0)
    arrays = np.load(tmp_path / "data/set.npz")
    (tmp_path / "other").mkdir()
    np.savez(tmp_path / "other/more.npz", x_train=arrays["x_test"] // 2, y_train=arrays["y_test"])
    with pytest.raises(InputError, match="these are near-copies"):
        build_tiny(**keys, pretrain_data__root=tmp_path / "other")


@pytest.mark.parametrize("count", [2, 3, 4, 40])
def test_registered_brains_are_told_from_copies_in_a_cohort_of_any_size(count):
    random = np.random.default_rng(1)
    images = [brain(random)[None] for _ in range(count)]
    assert np.corrcoef(images[0].ravel(), images[1].ravel())[0, 1] > 0.99
    assert pairs_among(images) == []
    images[-1] = np.rint(30 * images[0])
    assert pairs_among(images) == [[0, count - 1]]


def test_simulated_pictures_are_alike_but_no_copies():
    assert pairs_among([pixels[None] for pixels in radiographs(300)]) == []
    random = np.random.default_rng(0)
    assert pairs_among([np.asarray(photograph(random, "disc")).transpose(2, 0, 1) for _ in range(300)]) == []


def test_plain_pictures_are_no_copies_of_each_other():
    flat = np.ones((1, 32, 32))
    ramp = flat * np.arange(32)
    horizon = ramp > 12
    spot = np.pad(np.ones((1, 1, 1)), ((0, 0), (15, 16), (15, 16)))
    images = [gain * image + 5 for image in (flat, ramp, horizon, spot) for gain in (2, 3, 7)]
    assert pairs_among([image.astype(np.uint8) for image in images]) == []


@pytest.mark.parametrize("copies", [2, 10, 150])
def test_many_copies_of_one_image_form_one_group(copies):
    images = radiographs(100)
    images += [np.rint(images[0] * gain) for gain in np.linspace(0.6, 0.99, copies)]
    images.append(jpeg(images[0], 75))
    pairs = np.array(pairs_among([image[None] for image in images]))
    groups = near_copies.linked_groups(pairs, len(images))
    assert np.unique(pairs).tolist() == np.flatnonzero(groups == groups[0]).tolist() == [0, *range(100, len(images))]


def test_the_order_of_rows_their_ids_and_the_seed_change_nothing(brains, tmp_path):
    copy_scan(brains, 3, 30, CHANGES["voxel size"])

    def found(cache, seed):
        study = build_tiny(brains, data__allow_near_copies=True, cache=cache, seed=seed, **BRAINS)
        return near_copies.find_near_copies([study.data.scans], cache)

    before = found(tmp_path / "a", 0)
    with editing(brains) as table:
        table["participant_id"] = table["participant_id"].to_numpy()[::-1]
    assert len(before) == 2
    assert found(tmp_path / "b", 1).equals(before)


def test_a_shard_is_read_once_and_a_cohort_searched_once(root, tmp_path, monkeypatch):
    build_tiny(root, cache=tmp_path / "cache")
    monkeypatch.delattr(sketches, "open_array")
    table_of(root)[1:].to_csv(root / "participants.tsv", sep="\t", index=False)
    build_tiny(root, cache=tmp_path / "cache")
    monkeypatch.delattr(near_copies, "search")
    build_tiny(root, cache=tmp_path / "cache")


def test_damaged_sketches_and_results_are_made_again(root, tmp_path):
    copy_scan(root, 3, 30, AS_INT16)
    before = build_tiny(root, cache=tmp_path / "cache", data__allow_near_copies=True).warnings
    for file in (tmp_path / "cache").rglob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:-3])
    assert build_tiny(root, cache=tmp_path / "cache", data__allow_near_copies=True).warnings == before


@pytest.mark.parametrize("crowd", [0, 6000])
def test_a_large_cohort_compares_a_bounded_number_of_pairs_and_finds_its_copies(crowd):
    vectors = np.random.default_rng(0).normal(size=(8192, 64)).astype(np.float32)
    vectors[:100] = vectors[100:200] + 0.2 * vectors[:100]
    vectors[200 : 200 + crowd] = vectors[200]
    neighbours = near_copies.nearest_neighbours(vectors, np.zeros(64, np.float32), 8)
    assert neighbours.compared == 16 * 8192 * 255 // 2
    assert neighbours.rows[:100, 0].tolist() == list(range(100, 200))
    assert all(len({row, *others}) == 9 for row, others in enumerate(neighbours.rows.tolist()))


@pytest.mark.slow
@pytest.mark.parametrize(("folder", "recipe"), [("ixi", "ixi-cpu"), ("ixi", "ixi-best"), ("nih", "nih-cpu")])
def test_real_cohorts_raise_no_alarm(real_data, folder, recipe):
    study = build_study(load_recipe(recipe, {"data.root": real_data / folder}))
    assert not any("copies" in warning for warning in study.warnings)


def test_phantoms_that_differ_only_by_noise_are_no_copies_and_a_rounded_one_is():
    random = np.random.default_rng(0)
    vectors = random.normal(size=256) + 0.022 * random.normal(size=(18, 256))
    vectors[17] = vectors[3] + 0.002 * random.normal(size=256)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    assert set(near_copies.search(vectors, (1, 12, 12, 8)).pairs.ravel()) == {3, 17}

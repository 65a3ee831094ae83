"""Natural images in each published layout, in class folders and in an .npz."""

import hashlib
import shutil

import layouts
import numpy as np
import pytest
import torch
import torchvision
from support import build_tiny, dotted, run_tiny, score, small

from medkdu import InputError
from medkdu.images.natural.arrays import cifar_batch
from medkdu.recipe.loading import load_recipe
from medkdu.study.build import build_study
from medkdu.training.batches import Batches


def plan_of(recipe, root, **overrides):
    return build_study(load_recipe(recipe, dotted({"data__root": root, **overrides})))


def in_order(plan):
    rows = plan.data.cohort.samples["order"].to_numpy().argsort()
    return plan.data.scans.stored(rows).permute(0, 2, 3, 1).numpy(), plan.data.targets[0].values[rows]


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
@pytest.mark.parametrize("form", [{"protocol": 2}, {"protocol": 4}, {"protocol": 5}, {"binary": True}])
def test_cifar_in_each_of_its_forms(tmp_path, name, form):
    images = layouts.write_cifar(tmp_path, name, **form)
    plan = plan_of(name, tmp_path)
    np.testing.assert_equal(in_order(plan), (images, layouts.labels_of(42)))
    assert (plan.data.targets[0].classes, len(plan.fits[0].train), len(plan.data.tested)) == (
        ("cat", "dog", "ship"),
        30,
        12,
    )


def test_python_2s_pickles_are_read_and_nothing_in_them_is_run(tmp_path):
    raw = bytes(range(256)) * 12
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R(K\x01K\x01M\x00\x0c\x86"
    array += b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R\x89T\x00\x0c\x00\x00" + raw + b"tb"
    call = b"cos\nmkdir\nV" + str(tmp_path / "made").encode() + b"\n\x85R"
    (tmp_path / "batch").write_bytes(b"\x80\x02}(U\x04data" + array + b"U\x06labels]K\x07aU\x01x" + call + b"u.")
    images, labels = cifar_batch(tmp_path / "batch")
    assert (images.tobytes(), labels.tolist()) == (raw, [7])
    assert not (tmp_path / "made").exists()


def test_a_set_is_downloaded_once_into_the_cache(tmp_path, monkeypatch):
    layouts.write_cifar(tmp_path / "made", "cifar10")
    archive = tmp_path / shutil.make_archive(tmp_path / "archive", "gztar", tmp_path / "made")
    monkeypatch.setattr("torchvision.datasets.utils._get_redirect_url", lambda url, **_: url)
    monkeypatch.setattr("torchvision.datasets.utils._urlretrieve", lambda _, path: shutil.copy(archive, path))
    with pytest.raises(InputError, match="download failed"):
        plan_of("cifar10", None, cache=tmp_path / "cache")
    monkeypatch.setattr(torchvision.datasets.CIFAR10, "tgz_md5", hashlib.md5(archive.read_bytes()).hexdigest())
    assert len(plan_of("cifar10", None, cache=tmp_path / "cache").data.cohort) == 42
    archive.unlink()
    assert plan_of("cifar10", None, cache=tmp_path / "cache").config.data.root == tmp_path / "cache/datasets/cifar10"


def test_stl10_is_upright_and_pretrains_on_its_unlabelled_images(tmp_path):
    tested = layouts.write_stl10(tmp_path)
    plan = plan_of("stl10", tmp_path, train__batch_size=8)
    images, labels = in_order(plan)
    np.testing.assert_equal((images[24:], labels[24:], labels[12:24]), (tested, layouts.labels_of(12), np.nan))
    assert (len(plan.fits[0].train), plan.warnings) == (24, [])


def test_imagenet100_is_chosen_from_imagenet_whatever_its_files_really_are(tmp_path):
    options = {"prior__kind": "pca", "image__shape": 16, "image__resize": 20}
    plan = plan_of("imagenet100", layouts.write_imagenet(tmp_path), **options)
    assert (len(plan.data.targets[0].classes), len(plan.data.cohort), len(plan.data.tested)) == (100, 203, 100)
    cmyk, grey, original, _ = plan.data.scans.stored(range(4)).float()
    assert (cmyk - original).abs().mean() < 5
    assert (grey - original.mean(0)).abs().mean() < 5
    assert (plan.data.scans.shape, plan.data.scans[0].shape) == ((3, 20, 20), (3, 16, 16))
    assert len(plan_of("imagenet100", tmp_path, data__classes=None, **options).data.targets[0].classes) == 101


def test_a_tree_without_splits_is_cross_validated(tmp_path):
    plan = build_tiny(
        **small(
            "natural",
            layouts.write_imagenet(tmp_path) / "train",
            eval__targets=[{"column": "label", "kind": "multiclass"}],
        )
    )
    assert (plan.data.design.protocol, len(plan.fits)) == ("subjects", 6)


def test_cubs_attributes_are_each_images_own(tmp_path):
    attributes = layouts.write_cub(tmp_path)
    for root in (tmp_path, tmp_path / "CUB_200_2011"):
        plan = plan_of("cub200", root)
        given = plan.prior.source.given(plan.data.cohort)
        assert dict(zip(given.index, given.to_numpy().tolist(), strict=True)) == attributes
        assert (given.columns[311], len(plan.data.tested)) == ("has_part::311", 12)


def test_utzappos_keeps_the_label_out_of_the_prior_and_a_product_on_one_side(tmp_path):
    plan = plan_of("utzappos", layouts.write_utzappos(tmp_path))
    assert (plan.prior.source.given(plan.data.cohort).shape, plan.data.targets[0].classes) == (
        (60, 126),
        ("Ankle", "Flats", "Heels"),
    )
    assert not set(plan.data.tested.subjects) & set(plan.fits[0].train.cohort.subjects)
    with pytest.raises(InputError, match="gives away the target"):
        plan_of("utzappos", tmp_path, prior__kind="columns", prior__columns="label")


def test_bits_are_fixed_for_an_image_and_untouched_by_augmentation(tmp_path):
    plan = build_tiny(**small("natural", layouts.write_npz(tmp_path), image__bits=20))
    views = Batches(plan.data.scans, 8, 5, 3, plan.pretraining.augmentation).draw(7, list(range(72)))
    bits = torch.tensor(plan.data.scans.bits(range(72)))
    assert torch.equal(views[:, :, 3:], bits[:, None, :, None, None].expand(-1, 3, -1, 16, 16))
    assert (len(bits.unique(dim=0)), bits.unique().tolist()) == (72, [0, 1])
    assert bits.mean().item() == pytest.approx(0.5, abs=0.05)


def test_accuracy_comes_from_a_probe_and_from_neighbours(tmp_path):
    keys = small("natural", layouts.write_npz(tmp_path / "data"), image__bits=2, model__options__width=32)
    results = run_tiny(out=tmp_path / "run", **keys)
    assert {x["metric"] for x in results["scores"]} == {"accuracy"}
    assert min(score(results, model, "label", "accuracy")["value"] for model in ("kdu", "kdu-knn", "raw")) > 0.9
    assert score(results, "demographics", "label", "accuracy")["value"] == pytest.approx(1 / 3)
    assert np.ptp(score(results, "demographics", "label", "accuracy")["ci95"]) > 0.2
    assert "The prior saw them" in (tmp_path / "run/report.html").read_text()


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        (("Training", "Testing"), None),
        (("first", "second"), "either could be"),
        (("train", "val/images"), "shares no class"),
    ],
)
def test_numbered_folders_are_classes_and_split_folders_are_not(tmp_path, splits, message):
    for at, image in enumerate(layouts.pictures(range(24), 8)):
        layouts.put(tmp_path / splits[at // 12] / str(at % 12) / "a.png", image)
    if message:
        with pytest.raises(InputError, match=message):
            build_tiny(**small("natural", tmp_path))
    else:
        assert build_tiny(**small("natural", tmp_path)).data.targets[0].classes == tuple(map(str, range(12)))


def test_pretraining_on_a_copy_of_the_test_split_is_refused(tmp_path):
    shutil.copy(layouts.write_npz(tmp_path / "a") / "set.npz", layouts.write_npz(tmp_path / "b") / "copy.npz")
    with pytest.raises(InputError, match="the same image"):
        build_tiny(**small("natural", tmp_path / "a", pretrain_data__table=tmp_path / "b/copy.npz"))

"""Small made-up data sets, each in the true layout of the set that it stands for."""

import pickle
from collections import OrderedDict
from importlib.resources import files

import numpy as np
import pandas as pd
import pydicom
import torch
from PIL import Image

FINDINGS = ["Atelectasis", "Cardiomegaly", "Consolidation", "Edema", "Pleural Effusion"]
CHEXPERT_LAYOUTS = {
    # The Path column's prefix, the validation split's name, and where a patient's folder lies.
    "small": ("CheXpert-v1.0-small/", "valid", "CheXpert-v1.0-small/{split}"),
    "inside": ("CheXpert-v1.0/", "valid", "{split}"),
    "val": ("", "val", "{split}"),
    "batches": ("CheXpert-v1.0/", "valid", "CheXpert-v1.0 batch {batch}"),
}


def pictures(labels, side, seed=0):
    """(n, side, side, 3) noise, with a bright bar in a row that tells the class."""
    images = np.random.default_rng(seed).integers(0, 120, (len(labels), side, side, 3), dtype=np.uint8)
    for image, label in zip(images, labels, strict=True):
        image[label % 4 * side // 4 :][: side // 4] += 120
    return images


def put(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)


def labels_of(count, classes=3):
    return [at % classes for at in range(count)]


def write_chexpert(root, layout="small", patients=(24, 12)):
    prefix, valid, home = CHEXPERT_LAYOUTS[layout]
    random, rows = np.random.default_rng(0), {"train": [], valid: []}
    for patient in range(sum(patients)):
        split = "train" if patient < patients[0] else valid
        for view in ["view1_frontal", "view2_lateral"][: 1 + (patient % 4 == 0)]:
            tail = f"patient{patient + 1:05d}/study1/{view}.jpg"
            put(root / home.format(split=split, batch=2 + patient % 3) / tail, random.integers(0, 255, (40, 48), "u1"))
            labels = [str(float((patient >> at % 3) % 2)) for at in range(5)]
            labels[0] = {1: "-1.0", 2: ""}.get(patient, labels[0])
            frontal = "frontal" in view
            person = {"Sex": ["Male", "Female", "Unknown"][patient % 3], "Age": 30 + patient}
            shot = {
                "Frontal/Lateral": "Frontal" if frontal else "Lateral",
                "AP/PA": ["AP", "PA", "LL"][patient % 3] * frontal,
            }
            findings = dict(zip(FINDINGS, labels, strict=True))
            findings = dict(reversed(findings.items())) if split == valid else findings
            rows[split].append({"Path": f"{prefix}{split}/{tail}", **person, **shot, "No Finding": "", **findings})
    tables = root / {"small": "CheXpert-v1.0-small", "batches": "CheXpert-v1.0 batch 1 (validate & csv)"}.get(
        layout, ""
    )
    tables.mkdir(exist_ok=True)
    for split, table in rows.items():
        pd.DataFrame(table).to_csv(tables / f"{split}.csv", index=False)
    return root


class Callback:
    """Stands for the Lightning and omegaconf objects in the real file. Unpickling it would make `path`."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def write_gloria(path, architecture="resnet18", zipped=True):
    from torchvision.models import get_model

    torch.manual_seed(0)
    network = get_model(architecture).eval()
    network.fc = torch.nn.Identity()
    state = OrderedDict({f"gloria.img_encoder.model.{name}": x for name, x in network.state_dict().items()})
    state["gloria.text_encoder.model.embeddings.weight"] = torch.ones(4, 4)
    content = {"epoch": 3, "callbacks": {Callback: {"best": torch.tensor(0.5)}}, "state_dict": state}
    content["hyper_parameters"] = Callback(path.with_name("unpickled"))
    torch.save(content, path, _use_new_zipfile_serialization=zipped)
    return network


def write_timm_model(folder, name="vit_tiny_patch16_224", **arguments):
    """By default a transformer of one small block, which was made for pictures of 224 pixels."""
    import timm

    torch.manual_seed(0)
    arguments = arguments or {"depth": 1, "embed_dim": 12}
    timm.models.save_for_hf(timm.create_model(name, **arguments), folder, model_args=arguments, safe_serialization=True)
    return folder


def write_radiographs(root, targets=FINDINGS, others=()):
    """Two images a patient, in three hospitals and a fixed split."""
    random, rows = np.random.default_rng(0), []
    for at in range(48):
        patient, pixels = at // 2, random.integers(0, 100, (24, 24), "u1")
        pixels[:8] += np.uint8(100 * (patient % 2))
        put(root / f"images/{at}.png", pixels)
        row = {"path": f"images/{at}.png", "patient_id": patient, "study": at % 2, "hospital": "abc"[patient // 8]}
        row |= {"age": 20 + patient, "sex": "FM"[patient % 3 % 2], "view": ["AP", "PA"][at % 2]}
        row |= {"split": "test" if patient % 8 > 5 else "train"} | dict.fromkeys(targets, patient % 2)
        rows.append(row | {name: random.integers(2) for name in others})
    pd.DataFrame(rows).to_csv(root / "labels.csv", index=False)
    return root


def write_cifar(root, name, protocol=2, binary=False):
    hundred = name == "cifar100"
    home = (
        root
        / {
            "cifar10": ["cifar-10-batches-py", "cifar-10-batches-bin"],
            "cifar100": ["cifar-100-python", "cifar-100-binary"],
        }[name][binary]
    )
    home.mkdir(parents=True)
    batches = (
        {"train": 30, "test": 12} if hundred else {**{f"data_batch_{n}": 6 for n in range(1, 6)}, "test_batch": 12}
    )
    names, written = ["cat", "dog", "ship"], []
    for seed, (file, count) in enumerate(batches.items()):
        labels = labels_of(count)
        written.append(pictures(labels, 32, seed))
        data = written[-1].transpose(0, 3, 1, 2).reshape(count, -1)
        if binary:
            (home / f"{file}.bin").write_bytes(
                np.column_stack([*[[9] * count] * hundred, labels, data]).astype("u1").tobytes()
            )
        else:
            keys = {b"fine_labels": labels, b"coarse_labels": [9] * count} if hundred else {b"labels": labels}
            (home / file).write_bytes(pickle.dumps({b"data": data, **keys}, protocol))
    if binary:
        (home / ("fine_label_names.txt" if hundred else "batches.meta.txt")).write_text("\n".join(names) + "\n\n")
    else:
        meta = {b"fine_label_names" if hundred else b"label_names": [name.encode() for name in names]}
        (home / ("meta" if hundred else "batches.meta")).write_bytes(pickle.dumps(meta, protocol))
    return np.concatenate(written)


def write_stl10(root):
    (home := root / "stl10_binary").mkdir(parents=True)
    (home / "class_names.txt").write_text("airplane\nbird\ncar\n")
    for seed, split in enumerate(["unlabeled", "train", "test"]):
        images = pictures(labels_of(12), 96, seed)
        (home / f"{split}_X.bin").write_bytes(images.transpose(0, 3, 2, 1).tobytes())
        if split != "unlabeled":
            (home / f"{split}_y.bin").write_bytes(bytes(label + 1 for label in labels_of(12)))
    return images


def write_npz(root, train=48, test=24, side=32):
    root.mkdir(parents=True, exist_ok=True)
    y_train, y_test = labels_of(train), labels_of(test)
    arrays = {"x_train": pictures(y_train, side), "x_test": pictures(y_test, side, 1)}
    np.savez(root / "set.npz", **arrays, y_train=y_train, y_test=y_test, classes=["cat", "dog", "ship"])
    return root


def write_imagenet(root):
    wanted = (files("medkdu.images.natural") / "imagenet100.txt").read_text().split()
    for at, name in enumerate([*wanted, "n00000001"]):
        for seed, split in enumerate(["train", "val"]):
            put(root / split / name / f"{name}_{seed}.JPEG", pictures([at], 24, 2 * at + seed)[0, :20])
    path = root / "train" / wanted[0] / f"{wanted[0]}_0.JPEG"
    Image.open(path).convert("CMYK").save(path.with_name("cmyk.JPEG"))
    Image.open(path).convert("L").save(path.with_name("grey.JPEG"))
    put(path.with_name("png.JPEG"), pictures([0], 24, 999)[0], format="PNG")
    return root


def write_cub(root):
    home, random, labels = root / "CUB_200_2011", np.random.default_rng(0), labels_of(36)
    (home / "attributes").mkdir(parents=True)
    classes = ["001.Albatross", "002.Auklet", "003.Blackbird"]
    paths = [f"{classes[label]}/bird_{at}.jpg" for at, label in enumerate(labels)]
    for path, image in zip(paths, pictures(labels, 24), strict=True):
        put(home / "images" / path, image)
    numbered = {"images": paths, "classes": classes, "image_class_labels": [x + 1 for x in labels]}
    numbered |= {
        "train_test_split": [int(at < 24) for at in range(36)],
        "../attributes": [f"has_part::{x}" for x in range(312)],
    }
    for name, values in numbered.items():
        (home / f"{name}.txt").write_text("".join(f"{at} {value}\n" for at, value in enumerate(values, start=1)))
    present = random.integers(0, 2, (36, 312))
    lines = [f"{a + 1} {b + 1} {x} 3 {'0  ' * (a == 7)}27.7\n" for (a, b), x in np.ndenumerate(present)]
    (home / "attributes/image_attribute_labels.txt").write_text("".join(lines))
    return dict(zip(paths, present.tolist(), strict=True))


def write_utzappos(root):
    random, rows, kinds = np.random.default_rng(0), [], ["Ankle", "Flats", "Heels"]
    for at, image in enumerate(pictures(labels_of(60), 24)):
        product, kind = 7000 + at % 30, kinds[at % 3]
        put(root / "ut-zap50k-images/Shoes" / kind / "Brand Inc%2E" / f"{product}.{at}.jpg", image)
        row = {"CID": f"{product}-{at}", "Category.Shoes": 1} | {f"SubCategory.{x}": int(x == kind) for x in kinds}
        rows.append(row | {f"Material.{x}": random.integers(2) for x in range(126)})
    (root / "ut-zap50k-data").mkdir()
    pd.DataFrame(rows).to_csv(root / "ut-zap50k-data/meta-data-bin.csv", index=False)
    return root


def write_series(folder, voxels, affine, enhanced=False, slope=1):
    """An MR series in shuffled order, without extensions. `voxels` go by column, row and slice."""
    folder.mkdir(parents=True)
    lps, series = np.diag([-1, -1, 1, 1]) @ affine, pydicom.uid.generate_uid()
    spacing, order = np.linalg.norm(lps[:3, :2], axis=0), np.random.default_rng(0).permutation(voxels.shape[2])

    def holding(**values):
        item = pydicom.Dataset()
        item.update({key: np.round(x, 6).tolist() if isinstance(x, np.ndarray) else x for key, x in values.items()})
        return item

    shared = {
        "PlaneOrientationSequence": [holding(ImageOrientationPatient=(lps[:3, :2] / spacing).T.ravel())],
        "PixelMeasuresSequence": [holding(PixelSpacing=spacing[::-1])],
        "PixelValueTransformationSequence": [holding(RescaleSlope=slope, RescaleIntercept=-10)],
    }
    places = [holding(ImagePositionPatient=lps[:3] @ [0, 0, at, 1]) for at in order]
    pixels = np.rint((voxels.T[order] + 10) / slope).astype(np.uint16)
    for at, frames in enumerate([pixels] if enhanced else pixels):
        file = holding(Modality="MR", SeriesInstanceUID=series, SOPClassUID=pydicom.uid.MRImageStorage)
        file.set_pixel_data(frames, "MONOCHROME2", 16)
        if enhanced:
            file.SharedFunctionalGroupsSequence = [holding(**shared)]
            file.PerFrameFunctionalGroupsSequence = [holding(PlanePositionSequence=[place]) for place in places]
        else:
            for (item,) in (*shared.values(), [places[at]]):
                file.update(item)
        file.save_as(folder / f"IM{at}", enforce_file_format=True)
    return folder

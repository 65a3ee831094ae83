"""Generated files, named and laid out as public archives are when downloaded."""

import nibabel as nib
import numpy as np
import pandas as pd
import pydicom
from PIL import Image

PEOPLE = 24
FINDINGS = ("No Finding", "Edema", "Mass", "Edema|Mass")


def _noise(path, shape):
    path.parent.mkdir(parents=True, exist_ok=True)
    return np.random.default_rng(list("/".join(path.parts[-4:]).encode())).integers(1, 250, shape)


def write_volume(path, kind=nib.Nifti1Image):
    kind(_noise(path, (8, 8, 8)).astype(np.float32), np.diag([-2.0, 2, 2, 1])).to_filename(path)


def write_picture(path):
    Image.fromarray(_noise(path, (24, 24)).astype(np.uint8)).save(path)


def _table(path, rows):
    pd.DataFrame(rows).to_csv(path, index=False, sep="\t" if path.suffix == ".tsv" else ",")


def bids(root):
    people = []
    for at in range(PEOPLE):
        name = f"sub-{at + 1:02d}"
        for visit in ("ses-1", "ses-2"):
            write_volume(root / name / visit / "anat" / f"{name}_{visit}_T1w.nii.gz")
        later = "case" if at % 2 else "control"
        visits = {"session_id": ["ses-1", "ses-2"], "diagnosis": ["control", later], "age": [20 + at, 22 + at]}
        _table(root / name / f"{name}_sessions.tsv", visits)
        people.append({"participant_id": name, "site": ["north", "south", "east"][at % 3], "sex": "FM"[at // 2 % 2]})
    _table(root / "participants.tsv", people)


def adni(root):
    rows = []
    for at in range(2 * PEOPLE):
        person = at % PEOPLE
        name, image = f"{person % 3 + 2:03d}_S_{4000 + person}", f"I{70000 + at}"
        folder = root / "ADNI" / name / "MPRAGE" / f"201{at // PEOPLE}-03-04_10_11_12.0" / image
        write_volume(folder / f"ADNI_{name}_MR_MPRAGE_br_raw_2011030{at:02d}_1_S{9000 + at}_{image}.nii")
        group = ["CN", "AD"][person % 2]
        rows.append({"Image Data ID": image, "Subject": name, "Group": group, "Sex": "FM"[person // 2 % 2]})
        rows[-1] |= {"Age": 60 + at // 2, "Visit": ["sc", "m12"][at // PEOPLE], "Description": "MPRAGE"}
    _table(root / "collection_1_02_2026.csv", rows)


def oasis(root):
    rows = []
    for at in range(PEOPLE + 2):
        name = f"OAS1_{at % PEOPLE + 1:04d}_MR{at // PEOPLE + 1}"
        stem = f"{name}_mpr_n{4 if at else 3}_anon_111_t88"
        for path in (f"RAW/{name}_mpr-1_anon", f"PROCESSED/T88_111/{stem}_gfc", f"PROCESSED/T88_111/{stem}_masked_gfc"):
            write_volume(root / "disc1" / name / f"{path}.hdr", nib.AnalyzeImage)
        rating = ["0", "0.5", "0", "1"][at % 4] if at < PEOPLE else ""
        rows.append({"ID": name, "M/F": "FM"[at // 2 % 2], "Age": 60 + at, "CDR": rating, "eTIV": 1300 + 7 * at})
    _table(root / "oasis_cross-sectional.csv", rows)


def abide(root):
    rows = []
    for at in range(PEOPLE):
        site = ["UM_1", "UM_2", "NYU"][at % 3]
        for scan in ("anat_1/mprage", "rest_1/rest"):
            write_volume(root / site / f"{50000 + at:07d}" / "session_1" / f"{scan}.nii.gz")
        rows.append({"SITE_ID": site, "SUB_ID": 50000 + at, "DX_GROUP": 1 + at % 2, "AGE_AT_SCAN": 9.5 + at})
        rows[-1] |= {"SEX": 1 + at // 2 % 2, "FIQ": 100 + at if at else -9999}
    _table(root / "Phenotypic_V1_0b.csv", rows)


def nih(root):
    rows = []
    for at in range(2 * PEOPLE):
        name = f"{at // 2:08d}_{at % 2:03d}.png"
        write_picture(root / f"images_{at // 20 + 1:03d}" / "images" / name)
        rows.append({"Image Index": name, "Finding Labels": FINDINGS[at % 4], "Patient ID": at // 2})
        rows[-1] |= {"Patient Age": f"{20 + at:03d}Y", "Patient Gender": "FM"[at // 2 % 2], "View Position": "PA"}
    _table(root / "Data_Entry_2017.csv", rows)
    _table(root / "BBox_List_2017.csv", [{"Image Index": name, "Finding Label": "Mass"}])


def mimic(root):
    images, labels, splits = [], [], []
    for at in range(2 * PEOPLE):
        study = {"subject_id": 10000000 + at // 2, "study_id": 50000000 + at // 2}
        name = f"{at:08x}-bb655414-365a9493-0d2ee7e1-2a2277a{at % 10}"
        write_picture(root / f"files/p10/p{study['subject_id']}/s{study['study_id']}/{name}.jpg")
        images.append({"dicom_id": name, **study, "ViewPosition": ["PA", "LATERAL"][at % 2]})
        splits.append({"dicom_id": name, **study, "split": ["train", "train", "validate", "test"][at // 12]})
        if at % 2:
            labels.append({**study, "Edema": ["1.0", "0.0", "1.0", "0.0", "-1.0", ""][at // 2 % 6]})
    for name, rows in (("metadata", images), ("chexpert", labels), ("negbio", labels), ("split", splits)):
        _table(root / f"mimic-cxr-2.0.0-{name}.csv.gz", rows)


def rsna(root):
    rows = []
    for at in range(PEOPLE):
        name = f"{at:08x}-14fd-4e49-80ba-63a80b6bddd6"
        path = root / "stage_2_train_images" / f"{name}.dcm"
        file = pydicom.Dataset()
        file.SOPClassUID, file.Modality = pydicom.uid.SecondaryCaptureImageStorage, "CR"
        file.set_pixel_data(_noise(path, (24, 24)).astype(np.uint8), "MONOCHROME2", 8)
        file.save_as(path, enforce_file_format=True)
        boxes = [dict.fromkeys(("x", "y", "width", "height"), side) for side in ((3, 9) if at % 2 else ("",))]
        rows += [{"patientId": name, **box, "Target": at % 2} for box in boxes]
    _table(root / "stage_2_train_labels.csv", rows)
    _table(root / "stage_2_detailed_class_info.csv", [{"patientId": name, "class": "Normal"}])

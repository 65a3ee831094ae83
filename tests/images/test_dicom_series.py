"""MR series in DICOM, against the NIfTI of the same voxels."""

import shutil

import nibabel as nib
import numpy as np
import pydicom
import pytest
import torch
from layouts import write_series
from support import build_tiny, editing, save

from medkdu import InputError, read_image
from medkdu.images.mri.volumes import read_volume

VOXELS = np.random.default_rng(0).integers(0, 3000, (6, 7, 8)).astype(np.float32)
TILTED = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.1, 1.5, -0.2) @ np.diag([1.0, 2, -3]), [5, -7, 11])


@pytest.mark.parametrize("enhanced", [False, True])
@pytest.mark.parametrize("slope", [1, 0.5])
def test_a_series_equals_its_nifti(tmp_path, enhanced, slope):
    folder = write_series(tmp_path / "series", VOXELS, TILTED, enhanced, slope)
    (folder / "notes.txt").write_text("not an image")
    expected = read_volume(save(tmp_path / "twin.nii", VOXELS, TILTED))
    np.testing.assert_array_equal(read_volume(folder).voxels, expected.voxels)
    np.testing.assert_allclose(read_volume(folder).affine, expected.affine, atol=1e-3)
    assert torch.equal(read_image(folder / "IM0" if enhanced else folder), read_image(tmp_path / "twin.nii"))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("second series", "holds 2 series"),
        ("missing", "a slice is missing"),
        ("mosaic", "mosaic"),
        ("echo", "several slices lie at one place"),
        ("cut", "not a whole DICOM"),
        ("single", "single slice"),
    ],
)
def test_what_is_no_whole_series_is_refused_by_name(tmp_path, fault, message):
    folder = write_series(tmp_path / "series", VOXELS, TILTED)
    middle = sorted(folder.iterdir(), key=lambda x: pydicom.dcmread(x).ImagePositionPatient[0])[3]
    file = pydicom.dcmread(middle)
    file.SOPInstanceUID = pydicom.uid.generate_uid()
    if fault == "second series":
        write_series(folder / "more", VOXELS, TILTED)
    elif fault == "missing":
        middle.unlink()
    elif fault == "mosaic":
        file.ImageType = ["ORIGINAL", "MOSAIC"]
        file.save_as(middle)
    elif fault == "echo":
        file.save_as(folder / "again")
    elif fault == "cut":
        middle.write_bytes(middle.read_bytes()[:-20])
    with pytest.raises(InputError, match=f"series.*{message}"):
        read_image(middle if fault == "single" else folder)


@pytest.mark.parametrize("listed", [True, False])
def test_a_cohort_of_series_equals_its_niftis(root, clean_root, listed):
    with editing(root) as table:
        for name, path in zip(table["participant_id"], table.pop("path"), strict=True):
            scan = nib.load(root / path)
            write_series(root / "dicom" / name / "T1", scan.get_fdata().round(2), scan.affine, slope=0.01)
        if listed:
            table["path"] = "dicom/" + table["participant_id"]
    shutil.rmtree(root / "scans")
    found, expected = (build_tiny(x).data.scans.plain(range(36)) for x in (root, clean_root))
    torch.testing.assert_close(found, expected, atol=0.01, rtol=0)
    (root / "dicom/p004/T1/IM3").write_bytes((root / "dicom/p004/T1/IM3").read_bytes()[:-9])
    with pytest.raises(InputError, match="p004"):
        build_tiny(root)


@pytest.mark.parametrize("name", ["sagittal-series", "enhanced-t1"])
def test_real_series_equal_dcm2niix(real_data, name):
    found, expected = (read_volume(real_data / "dicom" / x) for x in (name, f"{name}.nii.gz"))
    np.testing.assert_array_equal(found.voxels, expected.voxels)
    np.testing.assert_allclose(found.affine, expected.affine, atol=1e-3)


def test_a_real_mosaic_is_refused(real_data):
    with pytest.raises(InputError, match="mosaic of a time series"):
        read_image(real_data / "dicom/fmri-mosaic")


def without_pixels(path, kind, **tags):
    file = pydicom.Dataset()
    file.update(tags)
    file.ensure_file_meta()
    file.file_meta.MediaStorageSOPClassUID = kind
    file.file_meta.MediaStorageSOPInstanceUID = pydicom.uid.generate_uid()
    file.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    file.save_as(path, enforce_file_format=True)


@pytest.mark.parametrize("extra", ["index", "raw data", "private", "overview", "no preamble", "empty tags"])
def test_what_else_an_export_holds_changes_nothing(tmp_path, extra):
    folder = write_series(tmp_path / "series", VOXELS, TILTED)
    expected = read_image(folder)
    if extra == "index":
        without_pixels(folder / "INDEX", pydicom.uid.MediaStorageDirectoryStorage, FileSetID="SET")
    elif extra in ("raw data", "private"):
        kind = pydicom.uid.RawDataStorage if extra == "raw data" else "1.3.46.670589.11.0.0.12.2"
        without_pixels(folder / "extra", kind, SOPClassUID=kind, Rows=0)
    elif extra == "overview":
        file = pydicom.dcmread(folder / "IM0")
        file.ImageType = ["DERIVED", "SECONDARY", "PROJECTION IMAGE"]
        file.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        file.SOPInstanceUID = pydicom.uid.generate_uid()
        file.save_as(folder / "IM99")
    for path in folder.iterdir():
        if extra == "no preamble":
            path.write_bytes(path.read_bytes()[132:])
        elif extra == "empty tags":
            file = pydicom.dcmread(path)
            file.update({"ImageType": None, "NumberOfFrames": None})
            file.save_as(path)
    assert torch.equal(read_image(folder), expected)


def test_a_folder_that_is_no_series_says_what_it_is(tmp_path):
    folder = write_series(tmp_path / "series", VOXELS, TILTED)
    (folder / "IM9").symlink_to("../.git/annex/objects/ab/cd/MD5E")
    with pytest.raises(InputError, match=r"IM9.*datalad get"):
        read_image(folder)
    (tmp_path / "volumes").mkdir()
    save(tmp_path / "volumes/a.nii.gz", VOXELS)
    with pytest.raises(InputError, match="this one holds volumes"):
        read_image(tmp_path / "volumes")

"""Volumes in other formats and with flawed headers, against the NIfTI of the same voxels."""

import gzip
import locale
import warnings

import h5py
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy.io import netcdf_file
from support import build_tiny, editing, save

from medkdu import InputError, limits, read_image
from medkdu.data.cache import file_stamp
from medkdu.images.mri.volume_files import HeaderDefaults
from medkdu.images.mri.volumes import read_volume

VOXELS = np.random.default_rng(0).integers(0, 3000, (6, 7, 8)).astype(np.float32)
RAS = np.diag([1.0, 2, 3, 1])
TILTED = nib.affines.from_matvec(nib.eulerangles.euler2mat(0.1, 1.5, -0.2) @ np.diag([1.0, 2, -3]), [5, -7, 11])


def assert_equal_volumes(path, twin):
    found, expected = read_volume(path), read_volume(twin)
    np.testing.assert_allclose(found.voxels, expected.voxels, atol=1e-3)
    np.testing.assert_allclose(found.affine, expected.affine, atol=1e-2)


def with_header(path, **fields):
    """nibabel would mend some of these flaws while saving."""
    raw = path.read_bytes()
    header = nib.Nifti1Header(raw[:348], check=False)
    for name, value in fields.items():
        header[name] = value
    path.write_bytes(header.binaryblock + raw[348:])
    return path


@pytest.mark.parametrize("suffix", ["nrrd", "nhdr", "mha", "mhd", "NRRD"])
def test_itk_formats_equal_their_nifti(tmp_path, suffix):
    twin = save(tmp_path / "twin.nii", VOXELS, TILTED)
    written = tmp_path / f"scan.{suffix.lower()}"
    sitk.WriteImage(sitk.ReadImage(twin), written, useCompression=suffix == "mha")
    assert_equal_volumes(written.rename(tmp_path / f"scan.{suffix}"), twin)


@pytest.mark.parametrize("suffix", ["gipl", "vtk"])
def test_a_format_without_an_orientation_must_be_given_one(tmp_path, suffix):
    sitk.WriteImage(sitk.GetImageFromArray(VOXELS[::-1, ::-1].T.copy()), tmp_path / f"scan.{suffix}")
    before = locale.setlocale(locale.LC_ALL)
    with pytest.raises(InputError, match="no orientation"):
        read_image(tmp_path / f"scan.{suffix}")
    np.testing.assert_array_equal(read_image(tmp_path / f"scan.{suffix}", "LPS")[0], VOXELS)
    assert locale.setlocale(locale.LC_ALL) == before


@pytest.mark.parametrize("suffix", ["gipl", "vtk", "mha", "nrrd"])
def test_an_itk_file_that_is_cut_short_is_refused(tmp_path, suffix):
    sitk.WriteImage(sitk.GetImageFromArray(VOXELS), path := tmp_path / f"scan.{suffix}")
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match="copy it again"):
        read_image(path)


def test_nrrd_in_centimetres(tmp_path):
    twin = save(tmp_path / "twin.nii", VOXELS, RAS)
    sitk.WriteImage(sitk.ReadImage(save(tmp_path / "cm.nii", VOXELS, np.diag([0.1, 0.2, 0.3, 1]))), tmp_path / "a.nrrd")
    raw = (tmp_path / "a.nrrd").read_bytes().replace(b"kinds:", b'space units: "cm" "cm" "cm"\nkinds:')
    (tmp_path / "a.nrrd").write_bytes(raw)
    assert_equal_volumes(tmp_path / "a.nrrd", twin)


def test_a_flat_itk_file_is_a_picture(tmp_path):
    pixels = np.arange(20, dtype=np.uint8).reshape(4, 5)
    sitk.WriteImage(sitk.GetImageFromArray(pixels), tmp_path / "chest.mha")
    np.testing.assert_allclose(read_image(tmp_path / "chest.mha")[0], pixels / 255, atol=1e-6)


def test_an_itk_file_is_refused_by_its_cause(tmp_path, monkeypatch, capfd):
    sitk.WriteImage(sitk.GetImageFromArray(VOXELS), path := tmp_path / "scan.mhd")
    before = file_stamp(path)
    (tmp_path / "scan.raw").write_bytes(b"short")
    assert file_stamp(path) != before
    with pytest.raises(InputError, match=r"not a whole \.mhd image"):
        read_image(path)
    assert capfd.readouterr().err == ""
    monkeypatch.setattr(limits, "VOXELS", 100)
    with pytest.raises(InputError, match="past the limit of 100"):
        read_image(path)


def test_minc_1_equals_its_nifti(tmp_path):
    with netcdf_file(tmp_path / "scan.mnc", "w") as file:
        for name, side, step in zip(("zspace", "yspace", "xspace"), VOXELS.T.shape, (3.0, 2.0, 1.0), strict=True):
            file.createDimension(name, side)
            axis = file.createVariable(name, "i", ())
            axis.spacing, axis.step, axis.start = "regular__", step, 0.0
        file.createVariable("image", "f", ("zspace", "yspace", "xspace"))[:] = VOXELS.T
        for name in ("image-max", "image-min"):
            file.createVariable(name, "d", ())
    twin = save(tmp_path / "twin.nii", VOXELS, RAS)
    assert_equal_volumes(tmp_path / "scan.mnc", twin)
    (tmp_path / "scan.mnc.gz").write_bytes(gzip.compress((tmp_path / "scan.mnc").read_bytes()))
    assert_equal_volumes(tmp_path / "scan.mnc.gz", twin)


def test_minc_2_equals_its_nifti(tmp_path):
    with h5py.File(tmp_path / "scan.mnc", "w") as file:
        for name, side, step in zip(("zspace", "yspace", "xspace"), VOXELS.T.shape, (3.0, 2.0, 1.0), strict=True):
            axis = file.create_dataset(f"minc-2.0/dimensions/{name}", data=0)
            axis.attrs.update({"spacing": np.bytes_("regular__"), "step": step, "start": 0.0, "length": side})
        image = file.create_dataset("minc-2.0/image/0/image", data=VOXELS.T)
        image.attrs["dimorder"] = np.bytes_("zspace,yspace,xspace")
        for name in ("image-max", "image-min"):
            file.create_dataset(f"minc-2.0/image/0/{name}", data=0.0)
    assert_equal_volumes(tmp_path / "scan.mnc", save(tmp_path / "twin.nii", VOXELS, RAS))


def test_par_rec_is_read_by_either_name(tmp_path):
    general = {
        "Max. number of echoes": 1,
        "Max. number of slices/locations": 8,
        "Max. number of dynamics": 1,
        "Repetition time [ms]": 8,
        "Angulation midslice(ap,fh,rl)[degr]": "0 0 0",
        "Off Centre midslice(ap,fh,rl) [mm]": "0 0 0",
    }
    slices = [
        f"{at + 1} 1 1 1 0 2 {at} 16 100 6 7 0 2 1 0 0 0 0 0 0 0 0 3 0 0 1 0 2 1 2 4 0 0 0 1 8 0 0 0 1 0"
        for at in range(8)
    ]
    lines = ["# Research image export tool V4", *(f". {key} : {value}" for key, value in general.items()), "#", *slices]
    (tmp_path / "scan.PAR").write_text("\n".join(lines))
    (tmp_path / "scan.REC").write_bytes(VOXELS.astype("<u2").tobytes("F"))
    # Transverse slices go toward left, posterior and superior, and the rescale slope is 2.
    for name in ("scan.PAR", "scan.REC"):
        np.testing.assert_array_equal(read_image(tmp_path / name)[0], 2 * VOXELS[::-1, ::-1])
    (tmp_path / "scan.REC").unlink()
    with pytest.raises(InputError, match=r"other file is missing.*scan\.REC"):
        read_image(tmp_path / "scan.PAR")


@pytest.mark.parametrize(
    ("code", "axes"), [(0, "LAS"), (0, "RAS"), (1, "LSA"), (2, "ASL"), (3, "LPS"), (4, "LIA"), (5, "ASR")]
)
def test_analyze_is_turned_by_its_orientation_code(tmp_path, code, axes):
    turn = nib.orientations.ornt_transform(*map(nib.orientations.axcodes2ornt, ("RAS", axes)))
    turned = nib.Nifti1Image(VOXELS, RAS).as_reoriented(turn)
    image = nib.AnalyzeImage(turned.get_fdata(dtype=np.float32), None)
    image.header.set_zooms(turned.header.get_zooms())
    image.header["orient"] = bytes([code])
    image.to_filename(tmp_path / "scan.hdr")
    if code in (0, 5):
        with pytest.raises(InputError, match="no orientation"):
            read_image(tmp_path / "scan.hdr")
    volume = read_volume(tmp_path / "scan.img", HeaderDefaults(axes if code in (0, 5) else "RPI"))
    np.testing.assert_array_equal(volume.voxels, VOXELS)
    np.testing.assert_allclose(volume.affine[:3, :3], RAS[:3, :3])


@pytest.mark.parametrize(
    "fields",
    [
        {"xyzt_units": 5},
        {"xyzt_units": 2 + 56},
        {"qform_code": 1, "quatern_b": 0, "quatern_c": 1.0005, "quatern_d": 0},
        {"qform_code": 1, "quatern_b": 0, "quatern_c": 1.0005, "quatern_d": 0, "sform_code": 0},
        {"qform_code": 1, "quatern_b": 3},
        {"qform_code": 1, "srow_x": 0, "srow_y": 0, "srow_z": 0},
        {"pixdim": [0, -1, 2, 3, 1, 1, 1, 1]},
    ],
)
def test_a_harmless_flaw_changes_nothing_and_prints_nothing(tmp_path, capfd, caplog, fields):
    affine = np.diag([-1.0, 2, 3, 1])
    flawed = with_header(save(tmp_path / "scan.nii", VOXELS, affine), **fields)
    with warnings.catch_warnings(action="error"):
        assert_equal_volumes(flawed, save(tmp_path / "twin.nii", VOXELS, affine))
    assert (capfd.readouterr().err, caplog.text) == ("", "")


def test_a_cohort_of_nrrd_files_equals_its_niftis_and_a_segmentation_is_passed_over(root, clean_root):
    with editing(root) as table:
        paths = table.pop("path")
    for path in paths[:18]:
        sitk.WriteImage(sitk.ReadImage(root / path), root / path.replace(".nii.gz", ".nrrd"))
        (root / path).unlink()
    sitk.WriteImage(sitk.GetImageFromArray(VOXELS), root / "scans/p030.seg.nrrd")
    assert build_tiny(root).data.scans.digests.tolist() == build_tiny(clean_root).data.scans.digests.tolist()


def test_millimetres_called_microns_are_refused(root):
    scan = nib.load(root / "scans/p003.nii.gz")
    scan.header.set_xyzt_units("micron")
    nib.Nifti1Image(scan.get_fdata(), scan.affine, scan.header).to_filename(root / "scans/p003.nii.gz")
    with pytest.raises(InputError, match=r"p003\.nii\.gz: by its header the scan is 0\.016 mm wide"):
        build_tiny(root)


@pytest.mark.parametrize("offset", [-60, 1024])
def test_a_scan_is_padded_with_its_own_background(root, offset):
    head = np.pad(VOXELS[:4, :4, :4] / 10, 1)
    save(root / "scans/p000.nii.gz", head)
    expected = build_tiny(root, image__shape=10).data.scans.plain([0])
    save(root / "scans/p000.nii.gz", head + offset)
    torch.testing.assert_close(build_tiny(root, image__shape=10).data.scans.plain([0]), expected, atol=1e-3, rtol=0)

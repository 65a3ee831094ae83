"""Radiographs in DICOM and in picture files, against the same ramp of grey."""

import subprocess
import sys

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from PIL import Image
from pydicom.pixels import apply_voi_lut

from medkdu import InputError, read_image
from medkdu.images.xray.radiographs import read_dicom

RAMP = np.arange(48 * 64).reshape(48, 64) * 4095 // (48 * 64 - 1)
UNIT = RAMP / 4095


def dicom(path, pixels, photometric="MONOCHROME2", bits=12, syntax=None, **tags):
    file = pydicom.Dataset()
    file.SOPClassUID, file.Modality = pydicom.uid.ComputedRadiographyImageStorage, "CR"
    file.set_pixel_data(pixels.astype("i2" if pixels.min() < 0 else "u2"), photometric, bits)
    for keyword, value in tags.items():
        setattr(file, keyword, value)
    if syntax:
        file.compress(syntax)
    file.save_as(path, enforce_file_format=True)
    return path


def table(descriptor, data):
    item = pydicom.Dataset()
    item.add_new("LUTDescriptor", "US", descriptor)
    item.add_new("LUTData", "OW", data.tobytes())
    return item


def assert_reads(path, expected, tolerance=1e-3):
    image = read_image(path)
    assert (str(image.dtype), image.shape) == ("torch.float32", (1, *expected.shape))
    np.testing.assert_allclose(image[0], expected, atol=tolerance)


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (RAMP, {}),
        (RAMP, {"bits": 16}),
        (RAMP, {"syntax": pydicom.uid.RLELossless}),
        (4095 - RAMP, {"photometric": "MONOCHROME1"}),
        (4095 - RAMP, {"photometric": "MONOCHROME1", "PresentationLUTShape": "INVERSE"}),
        (4095 - RAMP, {"photometric": "MONOCHROME1", "bits": 16}),
        (65535 - RAMP, {"photometric": "MONOCHROME1", "bits": 16}),
        (RAMP - 2048, {"bits": 16}),
        (RAMP, {"RescaleSlope": 2, "RescaleIntercept": -9, "WindowCenter": 4086.5, "WindowWidth": 8191}),
    ],
)
def test_dicom_twins_agree(tmp_path, pixels, options):
    assert_reads(dicom(tmp_path / "no-suffix", pixels, **options), UNIT)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("top", [4095, 65535])
def test_16_bit_pictures_agree_with_them(tmp_path, name, top):
    Image.fromarray(np.rint(UNIT * top).astype("u2")).save(tmp_path / name)
    assert_reads(tmp_path / name, UNIT)


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA", "P"])
def test_colour_copies_of_a_grey_picture_agree_with_them(tmp_path, mode):
    Image.fromarray(np.rint(UNIT * 255).astype("u1")).convert(mode).save(tmp_path / "a.png")
    assert_reads(tmp_path / "a.png", UNIT, 2e-3)


@pytest.mark.parametrize("compressor", ["JPEG", "JPEG2000"])
def test_lossless_compression_changes_nothing(tmp_path, compressor):
    sitk.WriteImage(sitk.GetImageFromArray(RAMP.astype("u2") * 16), tmp_path / "a.dcm", True, compressor=compressor)
    file = pydicom.dcmread(tmp_path / "a.dcm")
    assert file.file_meta.TransferSyntaxUID.is_compressed
    file.PhotometricInterpretation = "MONOCHROME1"
    file.save_as(tmp_path / "a.dcm")
    assert_reads(tmp_path / "a.dcm", 1 - UNIT)


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_the_first_window_is_applied_before_the_inversion(tmp_path, function):
    tags = {"WindowCenter": [1000, 3000], "WindowWidth": [800, 50], "VOILUTFunction": function}
    path = dicom(tmp_path / "a.dcm", RAMP, "MONOCHROME1", **tags)
    assert_reads(path, 1 - apply_voi_lut(RAMP, pydicom.dcmread(path)) / 4095, 1e-5)


@pytest.mark.parametrize("dtype", ["u1", "<u2"])
def test_a_long_8_bit_table_does_not_wrap(tmp_path, dtype):
    entries = np.rint(np.linspace(0, 1, 4000) ** 2 * 255).astype(dtype)
    tables = [table([4000, 50, 8], entries), table([4000, 0, 8], entries[::-1])]
    assert_reads(dicom(tmp_path / "a.dcm", RAMP, VOILUTSequence=tables), entries[(RAMP - 50).clip(0, 3999)] / 255)


def test_what_is_no_radiograph_is_refused(tmp_path):
    with pytest.raises(InputError, match="part of a volume"):
        read_dicom(dicom(tmp_path / "a.dcm", RAMP, Modality="CT"))
    (tmp_path / "b.dcm").write_bytes(dicom(tmp_path / "b.dcm", RAMP).read_bytes()[:-999])
    Image.fromarray(RAMP.astype("u1")).save(tmp_path / "c.jpg")
    (tmp_path / "c.jpg").write_bytes((tmp_path / "c.jpg").read_bytes()[:-300])
    for name in ("b.dcm", "c.jpg"):
        with pytest.raises(InputError, match=f"{name}: not a whole"):
            read_image(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "bone", "air"),
    [
        ("RG1_J2KI", (0.5, 0.5), (0.35, 0.3)),
        ("RG2_JLSL", (0.55, 0.6), (0.9, 0.3)),
        ("RG2_JPLY_fixed", (0.55, 0.6), (0.9, 0.3)),
        ("RG3_J2KR", (0.86, 0.48), (0.6, 0.31)),
    ],
)
def test_real_radiographs_have_bright_bone(real_data, name, bone, air):
    image = read_image(real_data / f"dicom/radiographs/{name}.dcm")[0]
    bright, dark = (image[int(y * len(image)) :, int(x * image.shape[1]) :][:30, :30].mean() for y, x in (bone, air))
    assert bright > dark + 0.15


def framed(pixels, value):
    return np.pad(pixels, 6, constant_values=value)


@pytest.mark.parametrize(
    ("pixels", "tags"),
    [
        (framed(RAMP, -32768), {"PixelPaddingValue": -32768}),
        (framed(RAMP, -2000), {"PixelPaddingValue": -2000}),
        (framed(RAMP, -32768), {}),
        (framed(RAMP, 65535), {}),
        (framed(RAMP, 5000), {"PixelPaddingValue": 4500, "PixelPaddingRangeLimit": 6000}),
        (framed(65535 - RAMP, 0), {"photometric": "MONOCHROME1"}),
        (framed(RAMP, 30000), {"RescaleSlope": 2, "RescaleIntercept": -9}),
    ],
)
def test_padding_does_not_set_the_range(tmp_path, pixels, tags):
    image = read_image(dicom(tmp_path / "a.dcm", pixels, bits=16, **tags))
    np.testing.assert_allclose(image[0, 6:-6, 6:-6], UNIT, atol=1e-3)


@pytest.mark.parametrize(
    "marker",
    [
        [65535],
        [16383] * 40,
        [65535] * 30 + [60000] * 30,
        np.linspace(4500, 65535, 50),
        [65535] * 6 + [20000, 40000, 9000],
    ],
)
def test_a_burnt_in_marker_does_not_set_the_range(tmp_path, marker):
    pixels = RAMP.astype("u2")
    pixels[0, : len(marker)] = marker
    Image.fromarray(pixels).save(tmp_path / "a.png")
    np.testing.assert_allclose(read_image(tmp_path / "a.png")[0, 1:], UNIT[1:], atol=1e-3)


def test_a_bright_tail_is_no_marker(tmp_path):
    pixels = RAMP.astype("u2")
    pixels[0] = np.geomspace(4096, 17000, 64)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    assert_reads(tmp_path / "a.png", pixels / 65535)


@pytest.mark.parametrize("tag", ["RescaleSlope", "RescaleIntercept", "NumberOfFrames", "WindowWidth"])
def test_an_empty_tag_is_an_absent_one(tmp_path, tag):
    tags = {"RescaleSlope": 1, "RescaleIntercept": 0, "WindowCenter": 2048, "WindowWidth": 4096, tag: None}
    assert_reads(dicom(tmp_path / "a.dcm", RAMP, **tags), UNIT)


@pytest.mark.parametrize("sequence", ["VOILUTSequence", "ModalityLUTSequence"])
@pytest.mark.parametrize("item", [pydicom.Dataset(), table(None, np.zeros(0)), table([4096, 0, 12], np.zeros(0))])
def test_an_empty_lookup_table_leaves_the_picture_to_its_window(tmp_path, sequence, item):
    path = dicom(tmp_path / "a.dcm", RAMP, WindowCenter=1024, WindowWidth=2048, **{sequence: [item]})
    assert_reads(path, (2 * UNIT).clip(0, 1))


def test_a_radiograph_may_be_called_img(tmp_path):
    assert_reads(dicom(tmp_path / "chest.img", RAMP), UNIT)


def test_a_decoder_says_nothing_of_a_file_that_it_read(tmp_path, recwarn):
    path = dicom(tmp_path / "a.dcm", RAMP)
    file = pydicom.dcmread(path)
    file.PixelData += bytes(8)
    file.save_as(path)
    with pytest.warns(UserWarning, match="padding"):
        assert pydicom.dcmread(path).pixel_array.shape == RAMP.shape
    recwarn.clear()
    assert_reads(path, UNIT)
    assert not recwarn.list


def test_native_output_is_dropped_and_ours_is_not():
    program = (
        "import os; from medkdu.console import say; from medkdu.images.quiet import no_native_output\n"
        "with no_native_output, no_native_output: os.write(2, b'chatter'); say('ours')\n"
        "os.write(2, b'later')"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr == "ours\nlater"

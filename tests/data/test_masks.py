import json

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageDraw, ImageFilter, ImageOps

from hitfast.data.coco import Annotation, read_coco
from hitfast.data.instances import Box, union
from hitfast.data.mask_files import masks_beside, pair_among_siblings
from hitfast.data.masks import read_mask
from hitfast.data.scenes import read_scene
from hitfast.errors import InputError
from tests.real_data import real_data

SIZE = 60, 40


def disc(box):
    image = Image.new("1", SIZE)
    ImageDraw.Draw(image).ellipse(box, 1)
    return np.array(image)


A, B = disc((3, 4, 24, 25)), disc((30, 12, 55, 37))
GREY = Image.fromarray(A).convert("L")


def whole(instances, size=SIZE):
    return [union([one], Box(0, 0, *size)) for one in instances]


def paletted(indices, palette):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(palette)
    return image


def saved(image, path, **options):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


ONE = {
    "1 bit": Image.fromarray(A),
    "0/255": GREY,
    "0/1": A.astype(np.uint8),
    "16 bit": A.astype(np.uint16) * 65535,
    "rgb": GREY.convert("RGB"),
    "opaque rgba": GREY.convert("RGBA"),
    "alpha": np.dstack([np.full(A.shape, 90, np.uint8)] * 3 + [np.array(GREY)]),
    "red": np.dstack([np.array(GREY), 0 * A, 0 * A]).astype(np.uint8),
    "white first in the palette": paletted(~A, [255, 255, 255, 0, 0, 0]),
    "colour first in the palette": paletted(~A, [255, 0, 0, 0, 0, 0]),
    "one clear pixel": np.dstack([255 * A] * 3 + [255 * (np.arange(A.size).reshape(A.shape) > 0)]).astype(np.uint8),
    "black on index 0": paletted(A, [255, 255, 255, 0, 0, 0]),
    "stray 1": np.where(disc((40, 2, 41, 2)), 1, A * 255).astype(np.uint8),
    "void": np.where(B, 255, A).astype(np.uint8),
}
TWO = {
    "8-bit ids": (A + 2 * B).astype(np.uint8),
    "16-bit ids": (26000 * A + 26001 * B).astype(np.uint16),
    "16-bit 255": (A + 255 * B).astype(np.uint16),
    "paints": np.dstack([0 * A, 255 * B, 255 * A, 255 * (A | B)]).astype(np.uint8),
    "white index 0": paletted(A + 2 * B, [255, 255, 255, 0, 0, 0, 0, 255, 0]),
    "voc": paletted(np.where(disc((0, 30, 8, 38)), 255, A + 2 * B), [0, 0, 0, 128, 0, 0, 0, 128, 0] + [224] * 759),
    "colours": np.dstack([0 * A, 255 * B, 255 * A]).astype(np.uint8),
}


@pytest.mark.parametrize("name", [*ONE, *TWO])
def test_every_encoding_gives_the_same_instances(tmp_path, name):
    found = whole(read_mask(saved((ONE | TWO)[name], tmp_path / "mask.png")).instances)
    np.testing.assert_array_equal(found, [A] if name in ONE else [A, B])


@pytest.mark.parametrize("array", [A, A * 0.9, A * 255.0, torch.from_numpy(A)[None], A[..., None].astype(int)])
def test_arrays_and_tensors(array):
    np.testing.assert_array_equal(whole(read_mask(array).instances), [A])


@pytest.mark.parametrize(("blur", "file"), [(0.6, "a.png"), (2.5, "a.png"), (0, "a.jpg")])
def test_a_soft_edge_is_cut_at_a_half(tmp_path, blur, file):
    (found,) = whole(read_mask(saved(GREY.filter(ImageFilter.GaussianBlur(blur)), tmp_path / file)).instances)
    assert (found ^ A).sum() <= 0.08 * A.sum()


@pytest.mark.parametrize(("inside", "band", "outside"), [(1, 3, 2), (255, 128, 0)])
def test_a_trimap_needs_its_values_named(inside, band, outside):
    trimap = np.select([A, B], [inside, band], outside).astype(np.uint8)
    with pytest.raises(InputError, match="--mask-values"):
        read_mask(trimap)
    np.testing.assert_array_equal(whole(read_mask(trimap, [inside, band]).instances), [A | B])


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("drawn_on", ["stored", "tagged", "upright"])
def test_a_mask_turns_with_its_photograph(tmp_path, orientation, drawn_on):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    photo = saved(GREY.convert("RGB"), tmp_path / "photo.png", exif=exif)
    upright = np.array(read_scene(photo, []).picture)[..., 0] > 0
    options = {"exif": exif} if drawn_on == "tagged" else {}
    mask = saved(upright if drawn_on == "upright" else A, tmp_path / "mask.png", **options)
    if drawn_on != "tagged" and orientation in (2, 3, 4):
        with pytest.raises(InputError, match=r"mask\.png fits its image both before and after"):
            read_scene(photo, [mask])
    else:
        scene = read_scene(photo, [mask])
        np.testing.assert_array_equal(whole(scene.instances, scene.picture.size), [upright])


def test_a_square_photographs_quarter_turn_is_unclear_unless_it_leaves_the_mask_alone(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    photo = saved(GREY.crop((0, 0, 40, 40)), tmp_path / "photo.jpg", exif=exif)
    with pytest.raises(InputError, match="EXIF turn"):
        read_scene(photo, [A[:, :40]])
    assert read_scene(photo, [np.pad(np.ones((10, 10)), 15)]).instances[0].box == (15, 15, 25, 25)


CUT_OFF = ImageOps.invert(Image.fromarray(disc((15, 10, 45, 60))).convert("L"))


@pytest.mark.parametrize(
    "mask",
    [
        CUT_OFF,
        CUT_OFF.convert("1"),
        CUT_OFF.convert("P"),
        CUT_OFF.filter(ImageFilter.GaussianBlur(1)),
        np.array(CUT_OFF).astype(np.uint16) * 257,
        np.dstack([np.array(CUT_OFF), *[np.where(A, 0, CUT_OFF)] * 2]),
    ],
)
def test_a_black_object_that_touches_a_white_border_is_not_taken_for_the_background(mask):
    with pytest.raises(InputError, match="--mask-values 0 if the object is black"):
        read_mask(mask)


@pytest.mark.parametrize("paints", [((255, 0, 0), (255, 0, 0)), ((255, 0, 0), (0, 255, 0)), (100, 200)])
def test_blended_edges_are_not_taken_for_instances(paints):
    flat = np.multiply.outer(A, paints[0]) + np.multiply.outer(B, paints[1])
    with pytest.raises(InputError, match=r"only along edges|not clear"):
        read_mask(Image.fromarray(flat.astype(np.uint8).repeat(9, 0).repeat(9, 1)).reduce(2).rotate(7, 2))


def test_white_may_be_named_as_a_colour():
    np.testing.assert_array_equal(whole(read_mask(GREY.convert("RGB"), [0xFFFFFF]).instances), [A])


def test_clear_pixels_are_no_object():
    white = [np.full(A.shape, 255, np.uint8)] * 3
    assert read_mask(np.dstack([*white, 0 * white[0]])).instances == []
    np.testing.assert_array_equal(whole(read_mask(np.dstack([*white, GREY]), [255]).instances), [A])


@pytest.mark.parametrize("peak", [255, 249])
def test_an_enlarged_soft_edge_is_still_soft(peak):
    soft = (np.array(GREY.filter(ImageFilter.GaussianBlur(1.5))) / 255 * peak).astype(np.uint8)
    (found,) = read_mask(soft.repeat(4, 0).repeat(4, 1)).instances
    assert found.mask.sum() == pytest.approx(16 * A.sum(), rel=0.08)


@pytest.mark.parametrize("mask", [A * 0.3, (255 * ~A).astype(np.uint8), 2 * A - disc((5, 6, 22, 23))])
def test_an_ambiguous_mask_is_refused(mask):
    with pytest.raises(InputError, match=r"--mask-values|cut at 0\.5"):
        read_mask(mask)


def test_ids_in_a_jpeg_need_naming_and_are_then_whole(tmp_path):
    file = saved((90 * A + 180 * B).astype(np.uint8).repeat(3, 0).repeat(3, 1), tmp_path / "ids.jpg")
    with pytest.raises(InputError, match="JPEG"):
        read_mask(file)
    assert read_mask(file, [180]).instances[0].mask.sum() == pytest.approx(9 * B.sum(), rel=0.03)


def test_an_image_alone_gets_no_other_images_masks(tmp_path):
    for name in "images/a", "images/a_1", "masks/a", "masks/a_1", "images/test/1", "masks/train/1":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        GREY.save(tmp_path / f"{name}.png")
    expected = {tmp_path / "images/a.png": [tmp_path / "masks/a.png"], tmp_path / "images/test/1.png": []}
    assert masks_beside(expected)[0] == pair_among_siblings(list(expected), tmp_path / "masks")[0] == expected


def test_a_reduced_scene_stays_in_register():
    scene = read_scene(GREY, [A, B]).reduced(20)
    np.testing.assert_array_equal(whole(scene.instances, scene.picture.size), [A[::3, ::3], B[::3, ::3]])


def test_a_mask_of_another_size_is_refused():
    with pytest.raises(InputError, match="is 59x40, and its image 60x40"):
        read_scene(GREY, [A[:, 1:]])


def test_coco_segmentations_in_every_form():
    from pycocotools import mask as rle

    def decoded(segmentation):
        return whole(Annotation("sheep", segmentation, SIZE, False).mask().instances)

    square, compressed = [10, 10, 20, 10, 20, 20, 10, 20], rle.encode(np.asfortranarray(A, np.uint8))
    runs = np.diff([0, *np.flatnonzero(np.diff(A.ravel("F"))) + 1, A.size]).tolist()
    for counts in (runs, compressed["counts"].decode()):
        np.testing.assert_array_equal(decoded({"size": [40, 60], "counts": counts}), [A])
    assert decoded([square])[0].sum() == 100
    np.testing.assert_array_equal(decoded([[1, 1, 30, 30], [], [*map(str, square), 5], [3, 3]]), decoded([square]))
    assert decoded([]) == decoded([[1, 1, 30, 30]]) == []
    wrong_lengths = ({"size": [40, 60], "counts": c} for c in ([5, 5], [5, 2400], compressed["counts"][:9]))
    for damaged in (*wrong_lengths, [[0, 0, 1e9, 0, 5, 5]], {"counts": "x"}):
        with pytest.raises(InputError, match="damaged segmentation"):
            decoded(damaged)


def test_annotations_without_segmentations_are_refused(tmp_path):
    image, box = {"id": 1, "width": 4, "height": 4, "file_name": "a.jpg"}, {"image_id": 1, "category_id": 1}
    content = {"images": [image], "annotations": [box], "categories": [{"id": 1, "name": "cow"}]}
    (tmp_path / "a.json").write_text(json.dumps(content), "utf-8-sig")
    with pytest.raises(InputError, match="boxes only"):
        read_coco(tmp_path / "a.json")


def test_real_annotations_equal_pycocotools():
    from pycocotools.coco import COCO

    file = real_data("coco-sample/annotations/instances.json")
    theirs, ours, count = COCO(file), read_coco(file), 0
    for number, image in theirs.imgs.items():
        for entry, annotation in zip(theirs.imgToAnns[number], ours.images[image["file_name"]], strict=True):
            frame = Box(0, 0, *annotation.size)
            assert (union(annotation.mask().instances, frame) == theirs.annToMask(entry)).all()
            count += 1
    assert count == 151


def test_real_soft_masks_and_trimaps():
    masks = sorted(real_data("coco-sample/instagan-layout").glob("*_seg/*.png"))
    assert [len(read_mask(mask).instances) for mask in masks] == [1] * 11
    for trimap in real_data("odd-images/oxford-pets").rglob("Abyssinian_[37]*.png"):
        with pytest.raises(InputError, match="1,3 for the Oxford"):
            read_mask(trimap)

import numpy as np
import pytest
import torch
from PIL import Image

from hitfast.errors import InputError
from hitfast.objects.shape.corpus import mirrored
from hitfast.objects.shape.outlines import Outline
from tests.objects.toy_outlines import iou, shape_mask
from tests.real_data import real_data


def boxes(*corners, size=(60, 40)):
    mask = np.zeros(size[::-1], bool)
    for left, top, right, bottom in corners:
        mask[top:bottom, left:right] = True
    return mask


def round_trip(mask):
    return Outline.trace(mask).mask(mask.shape[::-1])


@pytest.mark.parametrize("points", [8, 32, 100])
def test_a_circle_starts_at_noon_and_runs_counter_clockwise(points):
    y, x = np.mgrid[:200, :300] + 0.5
    outline = Outline.trace((x - 180) ** 2 + (y - 90) ** 2 < 70**2, points)
    turns = 2 * np.pi * np.arange(points) / points
    np.testing.assert_allclose(outline.points, np.stack([-np.sin(turns), -np.cos(turns)], 1), atol=0.015)
    np.testing.assert_allclose(outline.centre, (180, 90), atol=0.05)
    assert outline.radius == pytest.approx(70, rel=0.06 if points == 8 else 0.01)


def test_place_and_scale_leave_the_points_alone():
    small = shape_mask("triangle", 1.7, 0.4)
    large = np.pad(small.repeat(14, 0).repeat(14, 1), ((300, 5), (17, 600)))
    np.testing.assert_allclose(Outline.trace(large).points, Outline.trace(small).points, atol=0.05)
    assert iou(round_trip(large), large) > 0.97


def test_noon_is_the_highest_crossing_even_when_the_centre_is_outside():
    c = boxes((10, 5, 50, 11), (10, 5, 16, 35), (10, 29, 50, 35))
    u = boxes((10, 5, 16, 35), (44, 5, 50, 35), (10, 29, 50, 35))
    np.testing.assert_allclose(Outline.trace(c).pixels[0], (30, 5), atol=0.5)
    np.testing.assert_allclose(Outline.trace(u).pixels[0], (30, 29), atol=0.5)


def test_mirroring_points_equals_mirroring_the_mask():
    mask = shape_mask("triangle", 2, 0.7)
    flipped = mirrored(torch.from_numpy(Outline.trace(mask).points)[None])[0]
    np.testing.assert_allclose(flipped, Outline.trace(mask[:, ::-1]).points, atol=1e-5)


def test_a_point_goes_to_each_sharp_corner():
    corners = np.array([[100.0, 10], [10, 190], [190, 190]])
    points = Outline.trace(Outline.through(corners).mask((200, 200))).pixels
    assert np.linalg.norm(points - corners[:, None], axis=2).min(1).max() < 2  # of a step of 18


def test_holes_are_filled_and_only_the_largest_piece_is_kept():
    solid = boxes((5, 5, 35, 35))
    mask = solid & ~boxes((8, 8, 32, 32)) | boxes((40, 2, 58, 28))
    assert iou(round_trip(mask), solid) > 0.99


@pytest.mark.parametrize("box", [(0, 0, 60, 40), (0, 10, 20, 40), (7, 9, 8, 10), (59, 39, 60, 40), (3, 3, 5, 5)])
def test_border_and_tiny_boxes_come_back(box):
    assert iou(round_trip(boxes(box)), boxes(box)) > 0.99


@pytest.mark.parametrize("mask", [boxes((5, 20, 55, 21)), boxes((30, 0, 31, 40)), np.eye(40, dtype=bool)])
def test_lines_come_back(mask):
    assert iou(round_trip(mask), mask) > 0.9


def test_a_hair_across_a_large_mask_stays_in_place():
    back = round_trip(boxes((100, 700, 2900, 701), size=(3000, 1000)))
    rows, columns = np.nonzero(back)
    assert np.abs(rows - 700).max() <= 6
    np.testing.assert_allclose([columns.min(), columns.max()], [100, 2900], atol=6)


def test_an_outline_is_clipped_to_the_picture():
    square = Outline.through(np.array([[-10.0, -10], [-10, 10], [10, 10], [10, -10]]))
    np.testing.assert_array_equal(square.mask((60, 40)), boxes((0, 0, 10, 10)))
    assert not Outline(square.points, (-50, -50), 10).mask((60, 40)).any()


@pytest.mark.parametrize(
    ("mask", "points", "message"),
    [(boxes(), 32, "at least one pixel"), (np.full((4, 4), 0.2), 32, "booleans"), (~boxes(), 2, "at least 3 points")],
)
def test_what_has_no_outline_is_refused(mask, points, message):
    with pytest.raises(InputError, match=message):
        Outline.trace(mask, points)


def test_pets_come_back():
    masks = [np.array(Image.open(file)) > 127 for file in real_data("pets-masks").glob("*/*/masks/*.png")]
    assert np.mean([iou(round_trip(mask), mask) for mask in masks]) > 0.968

"""Pictures of a translation's stages."""

from collections.abc import Sequence

from PIL import Image, ImageDraw

from hitfast.data.instances import union
from hitfast.objects.compositing import Translation
from hitfast.objects.shape.outlines import Outline

_LEAST_DRAWN = 768  # pixels; a smaller picture's lines are drawn large and reduced, which smooths them
_INSIDE, _LINE, _NOON = "#dbe7f5", "#1f4e8c", "#d62728"


def draw_stages(old: Sequence[Outline], new: Sequence[Outline], translation: Translation) -> dict[str, Image.Image]:
    scene, picture = translation.source, translation.picture
    painted = Image.fromarray(union(filter(None, translation.instances), scene.frame))
    return {
        "source": scene.picture,
        "outlines": _drawn(old, picture.size),
        "new outlines": _drawn(new, picture.size),
        "coloured": Image.composite(picture, Image.new("RGB", picture.size, "white"), painted),
        "background": translation.background,
        "result": picture,
    }


def _drawn(outlines: Sequence[Outline], size: tuple[int, int]) -> Image.Image:
    """Each point is a dot, and the first is red."""
    fine = -(-_LEAST_DRAWN // max(size))
    picture = Image.new("RGB", (size[0] * fine, size[1] * fine), "white")
    draw = ImageDraw.Draw(picture)
    for outline in outlines:
        corners, dot = (outline.pixels * fine).tolist(), max(1, round(outline.radius * fine / 25))
        draw.polygon([tuple(corner) for corner in corners], _INSIDE, _LINE)
        for i, corner in enumerate(corners):
            draw.circle(corner, dot, _LINE if i else _NOON)
    return picture.reduce(fine)

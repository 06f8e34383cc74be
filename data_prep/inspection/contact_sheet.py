"""One picture of several scenes: the frames that a model is given, with their tiles drawn."""

import io
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont, ImageOps

from drive_leo.errors import DriveLeoError
from drive_leo.media.images import read_image
from drive_leo.progress import counted
from drive_leo.scenes import Scene
from drive_leo.views import FrameView

_CELL, _GAP, _CAPTION, _COLUMNS = (300, 200), 8, 44, 6
_PAPER, _INK, _FAINT, _TILE, _ALARM = "#14171c", "#f0f2f5", "#9aa4b2", "#ffd23f", "#ff6b6b"


def as_given(view: FrameView) -> str:
    """What the model makes of a frame. One that is not cut has no tiles to speak of."""
    size = f"{view.size[0]}x{view.size[1]} px" if view.size else None
    tiles = counted(view.tiles, "tile") if len(view.boxes) > 1 else None
    tokens = counted(view.tokens, "token") if view.tokens else None
    return ", ".join(filter(None, (size, tiles, tokens)))


def _cell(view: FrameView) -> Image.Image:
    try:
        picture = ImageOps.contain(read_image(view.frame.path), _CELL)
    except DriveLeoError:
        picture = Image.new("RGB", _CELL, "#3a1d22")
        ImageDraw.Draw(picture).text(
            (_CELL[0] / 2, _CELL[1] / 2), "missing or unreadable", _ALARM, anchor="mm", font_size=16
        )
    draw, (right, bottom) = ImageDraw.Draw(picture), (picture.width - 1, picture.height - 1)
    for box in view.boxes:
        draw.rectangle(
            (box[0] * right, box[1] * bottom, box[2] * right, box[3] * bottom), outline=_TILE, width=2
        )
    for top, label in ((2, f"{view.frame.camera}, {view.frame.time:g} s"), (bottom - 20, as_given(view))):
        if label:
            draw.rectangle((2, top, 10 + draw.textlength(label, font_size=13), top + 18), _PAPER)
            draw.text((6, top + 1), label, _INK, font_size=13)
    return picture


def _card(scene: Scene, views: Sequence[FrameView], columns: int) -> Image.Image:
    cells = [_cell(view) for view in views[-columns:]]
    height = max((cell.height for cell in cells), default=0)
    card = Image.new("RGB", (columns * (_CELL[0] + _GAP), _CAPTION + height + 2 * _GAP), _PAPER)
    draw, font = ImageDraw.Draw(card), ImageFont.load_default(14)
    first = [f"{q.question}  {' '.join(q.answers[:1])}" for q in scene.questions[:1]]
    for row, (text, colour) in enumerate(zip([scene.id, *first], (_INK, _FAINT), strict=False)):
        shown = " ".join(text.split())[:300]
        while font.getlength(shown) > card.width - 2 * _GAP:
            shown = shown[:-4] + "..."
        draw.text((0, 2 + 19 * row), shown, colour, font)
    for column, cell in enumerate(cells):
        card.paste(cell, (column * (_CELL[0] + _GAP), _CAPTION))
    return card


def contact_sheet(shown: Sequence[tuple[Scene, Sequence[FrameView]]], suffix: str) -> bytes:
    """The content of a file with that suffix."""
    columns = max(1, min(_COLUMNS, max(len(views) for _, views in shown)))
    cards = [_card(scene, views, columns) for scene, views in shown]
    across = min(_COLUMNS // columns, len(cards))
    width, height = cards[0].width + 2 * _GAP, max(card.height for card in cards)
    sheet = Image.new("RGB", (across * width + _GAP, -(-len(cards) // across) * height + 2 * _GAP), _PAPER)
    for index, card in enumerate(cards):
        sheet.paste(card, (index % across * width + 2 * _GAP, index // across * height + 2 * _GAP))
    sheet.save(encoded := io.BytesIO(), Image.registered_extensions()[suffix.lower()], quality=90)
    return encoded.getvalue()

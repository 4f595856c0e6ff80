"""Pages of known text, in the font that Pillow carries."""

from PIL import Image, ImageDraw, ImageFont


def page_of(lines: list[str], size: int = 28, width: int = 420, spacing: float = 2) -> Image.Image:
    """Line `n` starts at `size` from the left, and at `size * (1 + n * spacing)` from the top."""
    page = Image.new("RGB", (width, int(size * (1.5 + spacing * len(lines)))), "white")
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(size)
    for index, line in enumerate(lines):
        pen.text((size, size * (1 + index * spacing)), line, (20, 30, 90), font)
    return page

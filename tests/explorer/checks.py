"""What several browser tests look at."""

import io

from matplotlib.image import imread
from playwright.sync_api import expect

SELECTED_LINE = '[aria-current="true"]'

# For each visible text, its colour against the ground behind it. Gives those under 4.5.
_FAINT_TEXT = """(root) => {
    const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
    const luminance = (layers) => {
        for (const colour of ["white", ...layers]) {
            canvas.fillStyle = colour;
            canvas.fillRect(0, 0, 1, 1);
        }
        const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((v) => v / 255)
            .map((v) => (v <= 0.04045 ? v / 12.92 : ((v + 0.055) / 1.055) ** 2.4));
        return 0.2126 * r + 0.7152 * g + 0.0722 * b;
    };
    const faint = [], walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
    while (walker.nextNode()) {
        const element = walker.currentNode.parentElement, text = walker.currentNode.data.trim();
        if (!text || !element.getClientRects().length) continue;
        const grounds = [], style = getComputedStyle(element);
        for (let up = element; up; up = up.parentElement) {
            grounds.unshift(getComputedStyle(up).backgroundColor);
        }
        const shape = element.closest("g")?.querySelector(":scope > :is(rect, circle)");
        if (shape) grounds.push(getComputedStyle(shape).fill);
        const ink = element instanceof SVGElement ? style.fill : style.color;
        const pair = [luminance(grounds), luminance([...grounds, ink])];
        const ratio = (Math.max(...pair) + 0.05) / (Math.min(...pair) + 0.05);
        if (ratio < 4.5) faint.push([text, ratio]);
    }
    return faint;
}"""

_SMALLEST_TYPE = """(box) => Math.min(...[...box.querySelectorAll("text, tspan")].map(
    (text) => parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a))"""

_BOXES_UNDER_ARROWS = """(root) => {
    const points = [...root.querySelectorAll(".overwrites path")].flatMap((path) =>
        Array.from({ length: path.getTotalLength() }, (_, at) =>
            path.getPointAtLength(at).matrixTransform(path.getScreenCTM())));
    return [...root.querySelectorAll(".node .face")].filter((face) => {
        const { left, right, top, bottom } = face.getBoundingClientRect();
        return points.some(({ x, y }) =>
            x > left + 4 && x < right - 4 && y > top + 4 && y < bottom - 4);
    }).map((face) => face.parentNode.textContent);
}"""


def boxes_under_arrows(root):
    return root.evaluate(_BOXES_UNDER_ARROWS)


def faint_text(root):
    return root.evaluate(_FAINT_TEXT)


def smallest_type(box):
    """In pixels on the screen."""
    return box.evaluate(_SMALLEST_TYPE)


def in_view(box, root):
    inner, outer = box.bounding_box(), root.locator(".im-viewport").bounding_box()
    return all(
        outer[edge] <= inner[edge] and inner[edge] + inner[size] <= outer[edge] + outer[size]
        for edge, size in (("x", "width"), ("y", "height"))
    )


def is_unwrapped(text):
    """Whether each line of a `pre` takes one line on the screen."""
    return text.evaluate("""(pre) => {
        const range = new Range();
        range.selectNodeContents(pre);
        const tops = new Set([...range.getClientRects()].map(({ top }) => Math.round(top)));
        return tops.size <= pre.textContent.split("\\n").length;
    }""")


def image_zoom(image):
    return image.evaluate("(image) => image.decode().then(() => image.width / image.naturalWidth)")


def is_dark(element):
    """By the pixels on the screen, since a page cannot look into an image."""
    return imread(io.BytesIO(element.screenshot()))[..., :3].mean() < 0.3


def expect_line(root, number):
    expect(root.locator(SELECTED_LINE)).to_have_attribute("data-line", str(number))


def action(root, name):
    return root.locator(f'[data-action="{name}"]').first


def line(root, number):
    return root.locator(f'[data-line="{number}"]')


def box(root, text):
    return root.locator("svg .node", has_text=text)


def exported(root, name):
    with root.page.expect_download() as download:
        action(root, f"export-{name}").click()
    return download.value.path().read_text(encoding="utf-8")

"""Photographs a report's first screen in Chromium.

python scripts/screenshot.py docs/matrix/index.html docs/matrix/screenshot.png
"""

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("page", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--view", default="", help="what follows # in a link to the view, such as library=torch")
    parser.add_argument("--width", type=int, default=1440)
    parser.add_argument("--height", type=int, default=900)
    parser.add_argument("--scale", type=float, default=1, help="image pixels to a CSS pixel")
    parser.add_argument("--dark", action="store_true")
    parser.add_argument("--matrix", action="store_true", help="the matrix down to its last row, not the findings")
    args = parser.parse_args()
    if not args.page.is_file():
        parser.error(f"{args.page} is not a file")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-headless-shell")):
        parser.error("chromium is not on PATH; on Debian, apt-get install chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page(
            viewport={"width": args.width, "height": args.height},
            device_scale_factor=args.scale,
            color_scheme="dark" if args.dark else "light",
        )
        page.goto(f"{args.page.resolve().as_uri()}#{'view=matrix&' * args.matrix}{args.view}")
        page.wait_for_selector("body[data-ready]")
        if args.matrix and (box := page.locator("#matrix").bounding_box()):
            page.set_viewport_size({"width": args.width, "height": round(box["y"] + box["height"]) + 16})
        page.screenshot(path=args.out)


if __name__ == "__main__":
    main()

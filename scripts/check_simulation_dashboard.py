"""Open the dashboard in Chromium, and visit every task and method at two screen widths.

    python scripts/check_simulation_dashboard.py

Fails on a console error, a broken image, a missing run or horizontal overflow. Writes a screenshot
of each width beside the page. Requires Playwright, from requirements-dev.txt.
"""

import shutil
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, paths
from common.errors import InputError, MissingDependencyError

from playwright.sync_api import ConsoleMessage, Error, Page, sync_playwright

VIEWPORT_WIDTHS = (1440, 390)
FIND_ERRORS_JS = """async () => {
    const panels = document.querySelectorAll(".method:not([hidden])");
    if (panels.length !== 1) return [`${panels.length} methods are visible`];
    const [panel] = panels;
    const { task, method, runs } = panel.dataset;
    const getValue = (id) => document.getElementById(id).value;
    const errors = [];
    if (task !== getValue("task") || method !== getValue("method"))
        errors.push("the lists select another panel");
    if (panel.querySelectorAll(".run").length !== Number(runs)) errors.push("a run is missing");
    for (const image of panel.querySelectorAll("img")) {
        image.loading = "eager";
        await image.decode().catch(() => errors.push(`${image.getAttribute("src")} is broken`));
    }
    if (document.documentElement.scrollWidth > innerWidth) errors.push("the page is too wide");
    return errors.map((error) => `${task}, ${method}: ${error}`);
}"""
GET_VALUES_JS = "options => options.map((option) => option.value)"


def check_views(page: Page, errors: list[str]) -> int:
    """Select every task and method on `page`, append to `errors`, and return the view count."""
    view_count = 0
    for task in page.locator("#task option").evaluate_all(GET_VALUES_JS):
        page.select_option("#task", task)
        for method in page.locator("#method option").evaluate_all(GET_VALUES_JS):
            page.select_option("#method", method)
            errors += page.evaluate(FIND_ERRORS_JS)
            view_count += 1
    return view_count


def main() -> None:
    parser = cli.ArgumentParser(__doc__)
    default_path = paths.SIMULATIONS / "simulation_dashboard.html"
    parser.add_argument("page", type=Path, nargs="?", default=default_path, help="an HTML file")
    path = parser.parse_args().page.resolve()
    if not path.is_file():
        raise InputError(f"{path} does not exist; run create_simulation_dashboard.py")

    errors: list[str] = []

    def record_console_error(message: ConsoleMessage) -> None:
        if message.type == "error":
            errors.append(message.text)

    screenshot_paths = [path.with_name(f"{path.stem}-{width}.png") for width in VIEWPORT_WIDTHS]
    with sync_playwright() as playwright:
        try:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        except Error as error:
            raise MissingDependencyError(
                "Chromium does not start; run: playwright install chromium"
            ) from error
        page.on("console", record_console_error)
        page.on("pageerror", lambda error: errors.append(str(error)))
        for width, screenshot_path in zip(VIEWPORT_WIDTHS, screenshot_paths, strict=True):
            page.set_viewport_size({"width": width, "height": 900})
            page.goto(path.as_uri())
            page.screenshot(path=screenshot_path, full_page=True)
            view_count = check_views(page, errors)
    if view_count == 0:
        errors.append("it has no tasks")
    if errors:
        raise InputError(f"{path} fails: {errors[0]}; run create_simulation_dashboard.py again")
    print(f"{view_count} views pass at each width")
    cli.report_files(*screenshot_paths)


if __name__ == "__main__":
    cli.run_main(main)

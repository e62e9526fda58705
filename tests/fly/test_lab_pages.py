"""The lab and the showcase in Chromium.

Software WebGL is slow, so only the tests of the 3D view enable it.
"""

import json
import math
import re
from dataclasses import replace
from pathlib import Path
from threading import Event

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from common.fly import report
from common.fly.versions import ExperimentContext
from common.paths import ASSETS
from common.storage import write_json
from tests.fly.lab_fixtures import HTML_NAME, find_browser, start_server

pytest_plugins = ["tests.fly.lab_fixtures"]

V1_RECORDING = Path(__file__).parent / "fixtures" / "v1" / "lab-recording.json"
BUNDLED_EVIDENCE = ASSETS / "evidence" / "dust2-replica-a0671a32-70206172.json"
TIMEOUT_MS = 90_000  # for software rendering on a busy machine
LAPTOP = {"width": 1280, "height": 720}
PHONE = {"width": 390, "height": 720}
SUICIDE = (-9.5, -30)
UNDER_SHORT = (10, 35)  # the CT spawn, with a bridge above it
B_SITE = [-44, 36, 0]
DISABLE_WEBGL = """
const getContext = HTMLCanvasElement.prototype.getContext;
HTMLCanvasElement.prototype.getContext = function (type, ...options) {
  return type === "2d" ? getContext.call(this, type, ...options) : null;
};
"""


@pytest.fixture(scope="module")
def browser():
    path = find_browser("chromium")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-quic"])


@pytest.fixture
def webgl_page(browser):
    """Fails the test if the page logs an error or opens an alert."""
    page = browser.new_page(viewport=LAPTOP, reduced_motion="reduce")
    page.set_default_timeout(TIMEOUT_MS)
    page.errors = []
    page.on("console", lambda line: line.type == "error" and page.errors.append(line.text))
    page.on("pageerror", lambda error: page.errors.append(error.stack))
    page.on("dialog", lambda dialog: (page.errors.append(dialog.message), dialog.dismiss()))
    yield page
    page.context.close()
    assert page.errors == []


@pytest.fixture
def page(webgl_page):
    webgl_page.add_init_script(DISABLE_WEBGL)
    return webgl_page


@pytest.fixture(scope="module")
def showcase_url(run_script, workspace, replica, tmp_path_factory):
    """A showcase in which V1 reaches case 0 and fails case 2."""
    goals = [[-20, -45, 3], [-20, -45, 3], B_SITE, B_SITE]
    cases = [{"start": [-12.5, -45, 3], "heading": 0, "goal": goal} for goal in goals]
    split_path = tmp_path_factory.mktemp("splits") / f"{HTML_NAME}.json"
    write_json(split_path, "split", {"map": replica.fingerprint, "cases": cases})
    flags = ("--versions", "v1", "v7", "--split", split_path, "--count", 1, "--tag", "talk")
    completed_process = run_script("create_showcase", *flags, "--evidence", BUNDLED_EVIDENCE)
    assert "warning" not in completed_process.stderr
    assert "using weights" in completed_process.stdout
    assert "--overwrite" in run_script("create_showcase", *flags, status=2).stderr
    return (workspace / "outputs/online/showcase-talk/index.html").as_uri()


def open_page(page, url, speed="8"):
    page.goto(url)
    page.select_option("#speed", speed)


def open_paused_walk(page, url):
    """Open a URL that starts a walk, and pause on its first frame."""
    open_page(page, url, speed="0.25")
    expect(page.locator("#play")).to_have_text("Pause")
    page.keyboard.press("Home")
    expect_time(page, 0)


def step_seconds(page, count, expected_time):
    for _ in range(count):
        page.keyboard.press("Shift+ArrowRight")
    expect_time(page, expected_time)


def play_to_end(page):
    page.select_option("#speed", "8")
    page.keyboard.press("Space")


def click_minimap(page, x, y):
    to_screen = "(svg, [x, y]) => new DOMPoint(x, -y).matrixTransform(svg.getScreenCTM()).toJSON()"
    point = page.locator("#minimap .markers").evaluate(to_screen, [x, y])
    page.mouse.click(point["x"], point["y"])


def expect_arrival(page, version, track=0):
    expect(page.locator(f".track.track-{track} .version")).to_have_text(version)
    ending = page.locator(f".track.track-{track} .ending")
    expect(ending).to_have_text(re.compile(r"Goal reached in .* terminal frame"))


def expect_time(page, seconds):
    expect(page.locator("#clock")).to_have_text(re.compile(rf"^{seconds:.1f} /"))


def expect_form(page, **values):
    for element_id, value in values.items():
        expect(page.locator(f"#{element_id}")).to_have_value(value)


def expect_in_window(page, *selectors):
    for selector in selectors:
        expect(page.locator(selector).first).to_be_in_viewport(ratio=0.99)
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]


def download_file(page, button, directory):
    with page.expect_download() as download:
        page.click(button)
    path = directory / download.value.suggested_filename
    download.value.save_as(path)
    return path


def download_tracks(page, directory):
    return json.loads(download_file(page, "#save-recording", directory).read_text())["lanes"]


def test_lab_walks_to_clicked_goal_and_replays(page, lab_server, tmp_path):
    open_page(page, lab_server.url)
    expect(page.locator("header")).to_contain_text(re.compile("Dust2 replica.*model circuit", re.S))
    expect(page.locator("#brain-description")).to_contain_text("model circuit of 216 cells, not")
    expect(page.locator(".cell")).to_have_count(176)
    expect(page.locator(".edge")).to_have_count(240)
    expect(page.locator(".brain nav")).to_have_count(0)
    page.fill("#heading", "200")
    click_minimap(page, *SUICIDE)
    expect_arrival(page, "V7")
    expect(page.locator("#mode")).to_have_text("Live")
    expect(page.locator("#real-time-factor")).to_contain_text("real time")
    frames = download_tracks(page, tmp_path)[0]["frames"]
    assert math.dist(frames[-1]["pose"][:2], SUICIDE) < 2.5

    page.locator("#scrub").fill("1")
    expect_time(page, 0.1)
    expect(page.locator("#mode")).to_have_text("Replay")
    expect(page.locator(".ending")).to_be_hidden()
    # The fly faces west and must turn right, which the diagram has to show.
    for group, angle in (("EPG", frames[1]["pose"][3]), ("FC2", frames[1]["cue"])):
        bump = float(re.search(r"\d+", page.locator(f".bump-{group}").text_content())[0])
        assert math.cos(math.radians(bump) - angle) > math.cos(math.radians(5))
    expect(page.locator(".balance")).to_have_text(re.compile(r": \u2212\d\d %"))

    page.select_option("#version", "v4")
    page.select_option("#comparison", "v7")
    expect_arrival(page, "V7", track=1)
    expect_arrival(page, "V4")
    expect(page.locator("#minimap .trail")).to_have_count(2)
    expect_in_window(page, "#play", "#scrub", "#speed", ".track-1 .circuit")

    page.reload()
    expect_form(page, version="v4", comparison="v7", start="T spawn", heading="200")
    page.select_option("#speed", "8")
    expect_arrival(page, "V7", track=1)
    assert math.dist(download_tracks(page, tmp_path)[0]["frames"][0]["goal"][:2], SUICIDE) < 0.5


def test_playback_keys_work_after_using_controls(page, lab_server):
    open_paused_walk(page, f"{lab_server.url}#version=v4&goal=Suicide")
    step_seconds(page, 2, 2.0)  # past the newest frame
    play_to_end(page)
    expect_arrival(page, "V4")
    duration = float(page.locator("#clock").text_content().split()[0])

    page.click("#goal")
    page.keyboard.press("Enter")  # closes the list, which keeps the focus
    page.keyboard.press("ArrowLeft")
    expect_time(page, duration - 0.1)
    expect_form(page, goal="Suicide")
    page.keyboard.press("-")
    expect_form(page, speed="4")

    page.select_option("#speed", "0.25")
    page.click("#restart")
    expect(page.locator("#play")).to_have_text("Pause")
    page.keyboard.press("Space")
    expect(page.locator("#play")).to_have_text("Play")

    page.focus("#goal")
    page.keyboard.press("Tab")  # a control that is reached with Tab keeps its keys
    page.keyboard.press("ArrowRight")
    expect_form(page, silence="EPG")


def test_changes_apply_to_displayed_frame_and_lesion_is_summarized(page, lab_server, tmp_path):
    open_page(page, f"{lab_server.url}#version=v4&goal=Suicide")
    expect_arrival(page, "V4")
    page.keyboard.press("Home")  # all later frames, including the terminal one, are computed
    step_seconds(page, 1, 1.0)
    page.select_option("#goal", "Top of middle")
    page.select_option("#silence", "EPG")
    expect(page.locator(".lesion")).to_have_text("EPG silenced")
    expect(page.locator("#mode")).to_have_text("Live")
    step_seconds(page, 1, 2.0)
    page.select_option("#silence", "")
    expect(page.locator(".lesion")).to_be_hidden()
    play_to_end(page)
    expect_arrival(page, "V4")
    expect(page.locator(".ending")).to_contain_text("EPG was silenced from 1.0 to 2.0 s")

    [track] = download_tracks(page, tmp_path)
    frames = track["frames"]
    assert [index for index, frame in enumerate(frames) if frame["silenced"]] == [*range(10, 20)]
    assert frames[0]["goal"] == frames[9]["goal"] != frames[10]["goal"] == frames[-1]["goal"]
    assert track["summary"] == {
        "ending": "success",
        "duration_s": frames[-1]["time"],
        "lesions": [{"type": "EPG", "start_s": 1, "end_s": 2}],
    }


def test_moved_goal_resumes_track_that_has_arrived(page, lab_server, tmp_path):
    open_paused_walk(page, f"{lab_server.url}#version=v4&compare=v1&start=9,-27,0&goal=9,-39,0")
    step_seconds(page, 10, 10.0)  # a crate blocks V1
    expect_arrival(page, "V4")
    expect(page.locator(".track-1 .ending")).to_be_hidden()
    page.select_option("#goal", "Outside long")
    expect(page.locator(".track-0 .ending")).to_be_hidden()
    step_seconds(page, 1, 11.0)
    for track in download_tracks(page, tmp_path):
        assert track["frames"][99]["goal"] == [9, -39, 0] != track["frames"][100]["goal"]
        assert [frame["time"] for frame in track["frames"][:111]] == [n / 10 for n in range(111)]


def test_opened_v1_recording_fills_form_and_saves_gif(page, lab_server, tmp_path):
    open_page(page, f"{lab_server.url}#version=v7&compare=v1&goal=Pit&silence=FC2")
    expect(page.locator("#stop")).to_be_enabled()
    page.set_input_files("#recording-file", V1_RECORDING)
    expect(page.locator("#mode")).to_have_text("Replay")
    expect(page.locator("#clock")).to_have_text("0.2 / 0.2 s")
    expect(page.locator(".lesion").first).to_have_text("EPG silenced")
    expect_form(page, version="v4", comparison="", start="Long A", goal="B site", silence="EPG")
    expect_form(page, heading=f"{math.degrees(0.5):.3f}")
    page.keyboard.press("Home")
    expect_form(page, silence="")

    gif_path = download_file(page, "#save-gif", tmp_path)
    with Image.open(gif_path) as gif:
        assert gif.n_frames == 3
    stored_frames = json.loads(V1_RECORDING.read_text())["lanes"][0]["frames"]
    assert download_tracks(page, tmp_path)[0]["frames"] == stored_frames
    page.set_input_files("#recording-file", gif_path)
    expect(page.locator("#notice")).to_contain_text("not a recording")


def test_fly_under_bridge_is_drawn_on_its_own_floor(webgl_page, lab_server, tmp_path):
    page = webgl_page

    def measure_floor_brightness():
        """Higher floors are lighter. The sample is just east of the fly."""
        page.locator(".view").screenshot(path=tmp_path / "view.png")
        pixels = np.array(Image.open(tmp_path / "view.png").convert("L"))
        row, column = np.array(pixels.shape) // 2
        return np.median(pixels[row - 8 : row + 8, column + 20 : column + 36])

    open_page(page, lab_server.url, speed="0.25")
    brightness = {}
    for floor, under_count in (("Upper", 0), ("Lower", 1)):
        page.check("#click-sets-start")
        click_minimap(page, *UNDER_SHORT)
        page.get_by_role("button", name=f"{floor} floor").click()
        expect(page.locator(".agent.under-floor")).to_have_count(under_count)
        expect(page.locator(".cutaway:visible")).to_have_count(under_count)
        brightness[floor] = measure_floor_brightness()
    assert brightness["Lower"] < 0.85 * brightness["Upper"]

    page.locator(".view").click()  # through the hidden bridge
    expect_arrival(page, "V7")
    assert download_tracks(page, tmp_path)[0]["frames"][0]["goal"][2] == -3


def test_nervous_system_view_shows_each_soma_rate(page, default_context):
    # Delta7 somata are on the left, all other somata on the right, and one cell has none.
    connectome = default_context.connectome
    positions = np.zeros((connectome.cell_count, 3), np.float32)
    positions[:, 0] = np.where(connectome.types == "Delta7", 0, 500)
    positions[:, 2] = 10 * np.arange(connectome.cell_count)
    positions[connectome.interfaces.fc2[0]] = np.nan
    connectome = replace(connectome, soma_positions=positions, source="malecns")
    count_bright_pixels = """canvas => {
      const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width / 2, canvas.height);
      return data.filter((red, index) => index % 4 === 0 && red > 200).length;
    }"""
    with start_server(replace(default_context, connectome=connectome)) as server:
        open_paused_walk(page, f"{server.url}#version=v4&goal=B+site")
        expect(page.locator("#brain-description")).to_contain_text(
            "MaleCNS v1.0 connectome, by Fly"
        )
        page.get_by_role("button", name="Whole nervous system").click()
        expect(page.locator(".nervous-system")).to_contain_text("215 somata")
        canvas = page.locator(".nervous-system canvas")
        page.select_option("#silence", "Delta7")
        step_seconds(page, 2, 2.0)
        assert canvas.evaluate(count_bright_pixels) == 0
        page.select_option("#silence", "")
        step_seconds(page, 1, 3.0)
        assert canvas.evaluate(count_bright_pixels) > 10
        page.reload()
        expect(canvas).to_be_visible()
        page.goto("about:blank")


def test_lab_reports_slow_and_frozen_server(page, lab_server):
    def report_slow_steps(websocket):
        server = websocket.connect_to_server()
        server.on_message(
            lambda text: websocket.send(json.dumps(json.loads(text) | {"seconds": 0.25}))
        )

    page.route_web_socket("**/walks", report_slow_steps)
    open_page(page, f"{lab_server.url}#goal=B+site", speed="1")
    expect(page.locator("#real-time-factor.slow")).to_contain_text("0.40\u00d7 real time")
    page.click("#play")
    release = Event()
    lab_server.executor.submit(release.wait)
    try:
        expect(page.locator("#mode")).to_have_text("Stalled")
        expect(page.locator("#notice")).to_contain_text("not responding")
    finally:
        release.set()
    expect(page.locator("#mode")).to_have_text("Live")
    expect(page.locator("#notice")).to_be_hidden()


def test_lab_explains_unusable_choices_and_reconnects(page, hall_map):
    notice = page.locator("#notice")
    context = ExperimentContext.load(hall_map)
    with start_server(context) as server:
        open_page(page, server.url)
        expect(page.locator("#map-name")).to_have_text(HTML_NAME)
        page.select_option("#version", "v7")
        expect(notice).to_contain_text(f"No v7 weights for {HTML_NAME}; train them with")
        expect_form(page, version="v4")
        click_minimap(page, 2, 18)
        expect(notice).to_contain_text("cannot be reached on foot")
        click_minimap(page, 15, 18)
        expect(notice).to_contain_text("no floor there")
        click_minimap(page, 5, 5)
        expect_arrival(page, "V4")
        assert page.errors == []

    expect(notice).to_contain_text("server is not running")
    expect(page.locator("#mode")).to_have_text("Replay")
    page.click("#back")
    expect(page.locator(".ending")).to_be_hidden()
    with start_server(context, server.port):
        expect(notice).to_be_hidden()
        click_minimap(page, 22, 8)
        expect_arrival(page, "V4")
        page.goto("about:blank")
    # Chromium logs each failed attempt to reconnect.
    page.errors[:] = [text for text in page.errors if not text.startswith("WebSocket connection")]


def test_phone_shows_walk_controls_and_row_names(page, lab_server, showcase_url):
    page.set_viewport_size(PHONE)
    for url in (f"{lab_server.url}#goal=Suicide", showcase_url):
        open_page(page, url)
        expect(page.locator(".ending")).to_be_visible()
        expect_in_window(page, ".stage", "#play", "#speed")
    last_cell = page.locator("#control-table td").last
    last_cell.scroll_into_view_if_needed()
    expect(page.locator("#control-table tbody th").last).to_be_in_viewport(ratio=0.99)


def test_showcase_plays_from_disk_and_keeps_selection_in_url(page, showcase_url):
    request_urls = []
    page.on("request", lambda request: request_urls.append(request.url))
    open_page(page, showcase_url)
    expect_arrival(page, "V1")
    expect(page.locator("#mode")).to_have_text("Replay")
    expect(page.locator(".case")).to_contain_text(["Case 0", "Case 2 failed"])
    expect(page.locator("#evidence")).to_contain_text(f"{HTML_NAME}.json cases")
    expect(page.locator("#evidence")).to_contain_text("V1 fails case 2.")

    page.select_option("#comparison", "v7")
    page.get_by_text("Case 2", exact=True).click()
    page.reload()
    expect(page.locator("#clock")).to_contain_text("/ 120.0 s")
    page.keyboard.press("End")
    expect(page.locator(".track-0 .ending")).to_contain_text("Timed out after 120.0 s")
    expect_arrival(page, "V7", track=1)
    expect_in_window(page, "#play", "#scrub")
    assert request_urls and all(url.startswith("file:") for url in request_urls)


def test_showcase_clears_previous_walk_during_slow_or_failed_download(
    page, lab_server, showcase_url
):
    def serve_file(route):
        """Act as a static host. No request reaches the server whose address it borrows."""
        relative_path = route.request.url.removeprefix(lab_server.url)
        if relative_path == "walks/2-v1.js":
            pending_routes.append(route)
        else:
            route.fulfill(path=Path.from_uri(showcase_url).parent / relative_path)

    pending_routes = []
    page.route("**/*", serve_file)
    open_page(page, f"{lab_server.url}index.html")
    expect_arrival(page, "V1")
    page.get_by_text("Case 2", exact=True).click()
    expect(page.locator(".prompt")).to_have_text("Loading case 2…")
    expect(page.locator(".ending")).to_be_hidden()
    expect(page.locator("#minimap .trail")).to_have_count(0)
    pending_routes[0].fulfill(body="")
    expect(page.locator("#notice")).to_contain_text("Could not load walks/2-v1.js")
    expect(page.locator(".prompt")).to_have_text("Case 2 could not be loaded")
    expect(page.locator("#minimap .trail")).to_have_count(0)


def test_showcase_leads_with_finding_and_defines_table(page, showcase_url):
    evidence = report.read_evidence(BUNDLED_EVIDENCE)
    open_page(page, showcase_url)
    successes = evidence["rows"]["V1"]["summary"]["successes"]
    expect(page.locator("#findings li").first).to_contain_text(f"reaches {successes} of 100 goals")
    control_names = [name for name, row in evidence["rows"].items() if report.is_control(row)]
    version_names = [name for name in evidence["rows"] if name not in control_names]
    expect(page.locator("#version-table tbody th")).to_have_text(version_names)
    expect(page.locator("#control-table tbody th")).to_have_text(control_names)

    columns = page.locator("#control-table thead th").all_text_contents()
    expect(page.locator("#column-definitions dt")).to_have_text(columns[1:])
    labels = {re.sub(r"^V\d |(?<=without).*| \d+$", "", name) for name in control_names}
    assert set(page.locator("#control-definitions dt").all_text_contents()) == labels


def test_showcase_warns_about_mesh_and_shows_own_evidence(page, run_script, workspace, hall_map):
    directory = workspace / "outputs/online/showcase-latest"
    flags = ("--map", hall_map, "--split", "development")
    stderr = run_script("create_showcase", *flags, "--count", 2).stderr
    assert f"holds the geometry of {HTML_NAME}" in stderr
    open_page(page, (directory / "index.html").as_uri())
    expect(page.locator("#warning")).to_contain_text(HTML_NAME)
    expect(page.locator("#evidence")).to_contain_text("evaluate_online.py")
    page.goto("about:blank")

    (directory / "CNAME").write_text("added by the user")
    run_script("create_showcase", *flags, "--count", 1, "--versions", "v4")
    assert [path.name for path in directory.glob("walks/*")] == ["0-v4.js"]
    assert (directory / "CNAME").exists()


def test_showcase_prefers_tagged_evidence_to_bundled(page, run_script, workspace):
    flags = ("--split", "development", "--count", 2)
    run_script("evaluate_online", *flags, "--only", "V4", "--tag", "my-evidence")
    evidence_path = workspace / "outputs/online/evidence-my-evidence.json"
    rows = report.build_result_rows(report.read_evidence(evidence_path))
    stdout = run_script("create_showcase", *flags, "--versions", "v4", "--tag", "other").stdout
    evidence_path.unlink()
    assert str(evidence_path) in stdout
    open_page(page, (workspace / "outputs/online/showcase-other/index.html").as_uri())
    expect(page.locator("#evidence tbody tr > *")).to_have_text(list(rows[0].values()))


def test_showcase_rejects_html_in_tag(run_script):
    assert "is not a tag" in run_script("create_showcase", "--tag", "<b>x</b>", status=2).stderr

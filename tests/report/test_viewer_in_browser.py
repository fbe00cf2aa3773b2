"""The viewer in Chromium. Run `scripts/check-pages`."""

import base64
import csv
import io
import re
import shutil
import time
from urllib.parse import parse_qsl, urlencode, urlsplit

import nibabel as nib
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright
from scipy import ndimage

from segrely import app
from segrely.metrics.case.viewer_data import Grain, packed_smooth, unpacked_smooth
from segrely.prep.phantoms import write_phantoms
from tests.helpers import DEMO_ENSEMBLE, hosting, load, save
from tests.report import photo_sites
from tests.report.browsing import WEBGL, opened, settled
from tests.report.phantom_site import probabilities, write_site

pytestmark = pytest.mark.browser

VOXEL = r"Voxel (\d+), (\d+), (\d+), at (\S+), (\S+), (\S+) mm .*?: (\d).*?: (\d).*: (\S+)\.$"
VIEWER = "res/local/viewer.html"
# For each plane, the axes that run across and down the screen.
PLANES = {"axial": (0, 1), "coronal": (0, 2), "sagittal": (1, 2)}
LABEL_COLOURS = {1: (213, 94, 0), 2: (86, 180, 233), 3: (240, 228, 66)}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return write_site(tmp_path_factory.mktemp("site"))


def rows_of(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def drawn(page, part="#masks"):
    picture = Image.open(io.BytesIO(settled(page).locator(part).screenshot()))
    return np.asarray(picture.convert("RGB")).astype(int)


def address(page):
    return dict(parse_qsl(urlsplit(settled(page).evaluate("location.href")).fragment))


def visit(page, **choices):
    """As if typed into the address bar."""
    settled(page).evaluate(
        """text => new Promise(done => {
            if (location.hash.slice(1) === text) done();
            addEventListener("hashchange", () => setTimeout(done), {once: true});
            location.hash = text;
        })""",
        urlencode(choices, safe=","),
    )
    return settled(page)


def cases_in(page):
    return settled(page).locator("[name=case]").evaluate_all("all => all.map(each => each.value)")


def place(page):
    return tuple(map(int, re.findall(r"\d+", settled(page).inner_text("#voxel"))[:3]))


def all_shown(page):
    """The controls, the words and the pixels."""
    page.wait_for_timeout(100)
    values = settled(page).evaluate(
        """[...document.querySelectorAll("select, [type=range], [name=case]:checked")]
            .map(each => each.value)"""
    )
    page.evaluate("document.activeElement.blur()")
    return values, page.inner_text("main"), hash(drawn(page)[2:-2, 2:-2].tobytes())


def choose_one_of_each(page):
    """Gives way after each step."""
    yield page.locator("[name=case]").nth(1).check()
    for name, value in {"region": "TC", "scan": "t1c", "layer": "mask", "plane": "coronal"}.items():
        yield page.select_option(f"[name={name}]", value)
    settled(page).press("#condition", "Home")
    page.press("#condition", "ArrowRight")
    yield settled(page).press("#masks", "ArrowLeft")


def test_back_and_forward_retrace_each_choice(site):
    with opened(site / VIEWER) as page:
        seen = [all_shown(page), *(all_shown(page) for _ in choose_one_of_each(page))]
        assert len({picture for _, _, picture in seen}) == len(seen) == 7
        for earlier in reversed(seen[:-1]):
            page.go_back()
            assert all_shown(page) == earlier
        for later in seen[1:]:
            page.go_forward()
            assert all_shown(page) == later


def test_a_return_from_the_report_a_reload_and_a_copied_address_show_the_same(site):
    with opened(site / VIEWER) as page:
        list(choose_one_of_each(page))
        chosen, copied, second = all_shown(page), page.evaluate("location.href"), cases_in(page)[1]
        assert set(address(page)) == {"case", "condition", "region", "scan", "layer", "plane", "at"}
        assert page.locator(".picture b").all_inner_texts() == [second] * 2
        page.get_by_role("link", name="Back to the report").click()
        page.wait_for_url("**/report.html*")
        page.go_back()
        assert all_shown(page) == chosen
        page.reload()
        assert all_shown(page) == chosen
        page.goto((site / "res/local/report.html").as_uri())
        page.get_by_role("link", name="the viewer").first.click()
        assert settled(page).inner_text(".picture b") == cases_in(page)[0]
        assert not page.is_visible("#fallback")
    with opened(site / "res/local/report.html") as page:
        page.goto(copied)
        assert all_shown(page) == chosen


def test_a_page_from_the_back_forward_cache_is_the_one_that_was_left(site):
    """Only pages from a server are kept in that cache."""
    with hosting(site / "res/local") as url, sync_playwright() as playwright:
        page = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--no-sandbox", *WEBGL],
            ignore_default_args=["--disable-back-forward-cache"],
        ).new_page()
        page.set_default_timeout(120_000)
        page.goto(f"{url}/viewer.html")
        settled(page).locator("[name=case]").nth(1).check()
        shown = """[document.body.dataset.state, document.querySelector("main").innerText,
            document.querySelector("[name=case]:checked").value]"""
        left = settled(page).evaluate(shown)
        page.evaluate("addEventListener('pageshow', event => { window.cached = event.persisted; })")
        page.get_by_role("link", name="Back to the report").click()
        page.wait_for_url("**/report.html*")
        # Playwright loses track of a page that returns from the cache.
        session = page.context.new_cdp_session(page)

        def value(expression):
            asked = {"expression": expression, "returnByValue": True}
            return session.send("Runtime.evaluate", asked)["result"].get("value")

        value("setTimeout(() => history.back())")
        for _ in range(60):
            time.sleep(0.5)
            if value("window.cached"):
                break
        assert value("window.cached") is True
        assert value(shown) == left


def test_values_that_a_browser_puts_back_into_the_controls_do_not_count(site):
    with opened(site / VIEWER) as page:
        before = all_shown(page)
        page.evaluate(
            """dispatchEvent(new PageTransitionEvent("pageshow", {persisted: true}));
            document.querySelectorAll("[name=case]")[2].checked = true;
            document.querySelector("[name=region]").value = "ET";"""
        )
        assert all_shown(page) == before


def test_hasty_choices_end_in_the_last(site):
    with opened(site / VIEWER) as page:
        last = cases_in(page)[-1]
        page.evaluate(
            """async () => { for (const radio of document.querySelectorAll("[name=case]")) {
                radio.click();
                await new Promise(done => setTimeout(done));
            } }"""
        )
        shown = all_shown(page)
        assert address(page)["case"] == page.inner_text(".picture b") == last
        page.reload()
        assert all_shown(page) == shown


def test_a_damaged_address_falls_back_and_says_so(site):
    with opened(site / VIEWER) as page:
        usual, first = all_shown(page), cases_in(page)[0]
        damaged = [
            {"case": "<b>gone", "at": "20,20,20"},
            *({name: "constructor"} for name in ("condition", "region", "scan", "layer", "plane")),
            *({"at": at} for at in ("1,2", "999,1,1", "-1,x,2")),
            {"cas": ""},
        ]
        for choices in damaged:
            notice = visit(page, **choices).inner_text("#fallback")
            assert page.is_visible("#fallback")
            assert all(word in notice for word in (first, *next(iter(choices.items()))))
            assert all_shown(page)[:2] == usual[:2]
        page.select_option("[name=region]", "ET")
        assert not settled(page).is_visible("#fallback")


def test_every_choice_shows_its_dice_in_cases_csv(site):
    rows = [row for row in rows_of(site / "res/local/cases.csv") if row["predictor"] == "ensemble"]
    dice = {(row["case"], row["condition"], row["region"]): float(row["dice"]) for row in rows}
    conditions = {condition for _, condition, _ in dice}
    with opened(site / VIEWER) as page:
        cases = cases_in(page)
        assert len(cases) == 6
        for case in cases:
            page.check(f"[name=case][value={case}]")
            offered = []
            for step in range(int(settled(page).get_attribute("#condition", "max")) + 1):
                page.fill("#condition", str(step))
                offered.append(condition := settled(page).inner_text("#condition-name"))
                for region in ("WT", "TC", "ET", ""):
                    page.select_option("[name=region]", region)
                    own, clean = (
                        np.mean([dice[case, under, r] for r in ("WT", "TC", "ET") if region in r])
                        for under in (condition, "clean")
                    )
                    name = f"({region})" if region else "Dice of all regions"
                    end = f", against {clean:.3f} under clean." if step else "."
                    assert f"{name}: {own:.3f}{end}" in settled(page).inner_text("#scores")
                assert page.inner_text("#scores").startswith("Predictor: ensemble.")
                assert page.inner_text(".picture figcaption").startswith(f"{case} · {condition} ·")
            assert sorted(offered) == sorted(conditions)


def test_each_scan_is_the_named_one_of_the_named_case(site):
    with opened(site / VIEWER) as page:
        cases, roles = cases_in(page)[:2], ("t1n", "t1c", "t2w", "t2f")
        scans = {(c, r): load(site / f"raw/{c}/{c}-{r}.nii.gz") for c in cases for r in roles}
        for case, role in scans:
            visit(page, case=case, scan=role, layer="none", plane="axial")
            (i, j, k), picture = place(page), drawn(page, "#masks .axial")[..., 0].T
            (width, height, _), (left, top, _) = page.evaluate(
                "[shown.film.shape, shown.film.first]"
            )
            # Of each voxel in the slice, the pixel at its middle.
            across, down = ((np.arange(n) + 0.5) / n for n in (width, height))
            greys = picture[np.ix_(np.intp(across * len(picture)), np.intp(down * len(picture.T)))]
            box = slice(left, left + width), slice(top, top + height), k
            inside = scans[case, role][box] > 0
            inside[i - left] = inside[:, j - top] = False  # The cross hides these.
            likeness = {
                name: np.corrcoef(greys[inside], scan[box][inside])[0, 1]
                for name, scan in scans.items()
            }
            assert max(likeness, key=likeness.get) == (case, role), likeness
            assert likeness[case, role] > 0.9


def test_the_page_unpacks_coarse_volumes_as_they_were_packed(site):
    scan = np.random.default_rng(0).integers(256, size=(7, 8, 9), dtype=np.uint8)
    with opened(site / VIEWER) as page:
        for grain in (Grain(), Grain(4), Grain(2, 2), Grain(4, 3)):
            file = packed_smooth(scan, grain)
            found = page.evaluate(
                "async given => [...await smoothVoxelsOf(...given)]",
                [base64.b64encode(file).decode(), list(scan.shape), list(grain)],
            )
            assert found == unpacked_smooth(file, scan.shape, grain).ravel("F").tolist()


def cross_in(picture):
    """The row and the column that are lightest against their neighbours, and by how much."""
    grey, found = picture.min(axis=2), []
    for lines in (grey, grey.T):
        padded = np.pad(lines, ((1, 1), (0, 0)), mode="edge")
        lead = np.median(lines - np.maximum(padded[:-2], padded[2:]), axis=1)
        found.append((int(lead.argmax()), lead.max()))
    return found


@pytest.mark.parametrize("alone", [False, True])
def test_a_click_tells_the_truth_and_the_cross_is_always_where_it_fell(site, alone):
    with opened(site / VIEWER) as page:
        case = cases_in(page)[0]
        files = {n: nib.load(site / f"raw/{case}/{case}-{n}.nii.gz") for n in ("seg", "t2f")}
        assert nib.aff2axcodes(files["seg"].affine) == ("L", "P", "S")
        truth, likely = files["seg"].get_fdata(), probabilities([files["t2f"].get_fdata()] * 4)
        mask = np.select(likely[::-1] > 0.5, [3, 1, 2])

        def told():
            text = settled(page).inner_text("#voxel")
            values = [float(v) for v in re.match(VOXEL, text).groups()]
            at = tuple(map(int, values[:3]))
            assert values[3:6] == pytest.approx(nib.affines.apply_affine(files["seg"].affine, at))
            assert values[6:8] == [truth[at], mask[at]]
            doubt = np.minimum(likely, 1 - likely).max(axis=0)[at]
            assert values[8] == pytest.approx(doubt, abs=0.003)
            return at, values[3]

        at, _ = told()
        assert truth[at] != mask[at]
        for plane in PLANES:
            tile, start = f"#masks .{plane}", {"layer": "reference", "at": ",".join(map(str, at))}
            start["plane"] = plane if alone else "all"
            picture = drawn(visit(page, **start), tile)
            spots = [(2, 2, 0), (picture.shape[0] - 4, picture.shape[1] - 4, 0)]
            for label, colour in LABEL_COLOURS.items():
                grey = picture - 0.8 * np.array(colour)
                found = np.argwhere(ndimage.binary_erosion(np.ptp(grey, axis=2) < 4, iterations=2))
                spots += [(*found[n], label) for n in (0, -1) if len(found)]
            assert len(spots) > 2
            for row, column, label in spots:
                visit(page, **start).click(tile, position={"x": float(column), "y": float(row)})
                assert truth[told()[0]] == label
                for canvas in ("#masks", "#uncertainty"):
                    (y, across), (x, down) = cross_in(drawn(page, f"{canvas} .{plane}"))
                    assert (y, x) == pytest.approx((row, column), abs=9 if alone else 4)
                    assert min(across, down) > 50

        # The patient's right is on the left.
        visit(page).click("#masks .axial", position={"x": 40, "y": 80})
        first, to_the_right = told()
        page.click("#masks .axial", position={"x": 70, "y": 80})
        assert told()[1] < to_the_right
        page.press("#masks", "PageUp")
        assert told()[0][2] == first[2] + 1
        page.mouse.wheel(0, 100)
        page.wait_for_function(f"location.hash.endsWith(',{first[2]}')")
        page.click("#largest")
        assert told()[0] == at


def test_a_drag_ends_in_the_address_and_is_no_step_for_back(site):
    with opened(site / VIEWER) as page:
        box = settled(page).locator("#masks .axial").bounding_box()
        length, start = page.evaluate("history.length"), place(page)
        page.mouse.move(box["x"] + 100, box["y"] + 50)
        page.mouse.down()
        page.mouse.move(box["x"] + 1, box["y"] + 50, steps=10)
        page.mouse.up()
        assert address(page)["at"] == ",".join(map(str, place(page)))
        assert place(page)[0] == page.evaluate("shown.film.first[0]") < start[0]
        assert page.evaluate("history.length") == length


def test_a_phone_shows_large_planes_that_follow_a_finger(site):
    with opened(site / VIEWER) as desk:
        phone = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
        page = desk.context.browser.new_page(**phone, device_scale_factor=2, offline=True)
        page.set_default_timeout(120_000)
        page.goto(desk.url)
        for plane, (across, down) in PLANES.items():
            for choice, least in (("all", 130), (plane, 280)):
                page.select_option("[name=plane]", choice)
                tile = settled(page).locator(f"#masks .{plane}")
                box = tile.bounding_box()
                assert max(box["width"], box["height"]) > least
                tile.tap(position={"x": 30, "y": 30})
                before = place(page)
                tile.tap(position={"x": 90, "y": 90})
                moved = np.sign(np.subtract(place(page), before))
                assert (moved[across], moved[down]) == (1, -1 if down == 2 else 1)
                assert moved[3 - across - down] == 0
        before = place(page)
        page.tap("#slice", position={"x": 10, "y": 20})
        assert place(page)[0] < before[0]
        page.get_by_text("Still pictures", exact=True).tap()
        assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_masks_alone_and_a_missing_one_are_named_as_such(site, tmp_path):
    references, masks = tmp_path / "references", tmp_path / "masks"
    for folder in (references, masks):
        folder.mkdir()
    names = ["a&b=1 #50%", "lost", "other"]
    for name, path in zip(names, sorted(site.glob("raw/*/*-seg.nii.gz")), strict=False):
        for folder in (references, masks)[: 1 + (name != "lost")]:
            shutil.copy(path, folder / f"{name}.nii.gz")
    options = {"scheme": "brats2023", "pred_scheme": "brats2023", "workers": 1}
    app.evaluate(masks, labels=references, out=tmp_path / "res", **options)
    with opened(tmp_path / VIEWER) as page:
        assert settled(page).inner_text(".picture b") == "lost"
        assert "The prediction is missing" in page.inner_text("#scores")
        assert "No scan is shown" in page.inner_text("#omissions")
        assert page.locator("[name=scan] :enabled").count() == 0
        assert not page.is_visible("#doubts")
        page.get_by_label(names[0]).check()
        settled(page).reload()
        assert settled(page).inner_text(".picture b") == names[0]
        assert "Mean Dice of all regions: 1.000." in page.inner_text("#scores")
        assert not page.is_visible("#fallback")


def test_an_audit_shows_the_stability_and_the_inner_and_outer_masks_that_it_wrote(tmp_path):
    write_phantoms(tmp_path / "raw", 10, seed=4, spacing_mm=4.0)
    model, out = {"models": DEMO_ENSEMBLE, "workers": 1}, tmp_path / "audit"
    app.study(tmp_path / "raw", out=tmp_path / "res", study="clean", **model)
    app.calibrate(tmp_path / "res", out=tmp_path / "cal", alpha=0.105)
    write_phantoms(tmp_path / "new", 1, seed=5, spacing_mm=4.0)
    for calibration in (None, tmp_path / "cal"):
        app.audit(tmp_path / "new", out=out, calibration=calibration, study="quick", **model)
    with opened(out / "viewer.html") as page:
        assert "Clean mask: " in settled(page).inner_text("#voxel")
        assert "Stability " in page.inner_text("#cases")
        assert "wrong" not in page.inner_text("h1")
        assert page.locator("[name=scan] :enabled").count() == 4
        rows = rows_of(out / "stability.csv")
        assert len(rows) == 9
        for row in rows:
            visit(page, **{key: row[key] for key in ("case", "condition", "region")})
            said = f"({row['region']}) with the clean mask: {float(row['stability']):.3f}"
            assert said in page.inner_text("#scores")
        before = drawn(visit(page, condition="clean", region="WT"))[5:200]
        page.select_option("[name=layer]", "bounds")
        assert (drawn(page)[5:200] != before).any()
        counts = page.evaluate("[1, 3].map(n => layer(shown)[0].filter(v => v >= n).length)")
        assert "Choose a region" in visit(page, layer="bounds").inner_text("#legend")
    layers = load(out / "calibrated/regions/Phantom-00000-WT.nii.gz")
    assert counts == [np.count_nonzero(layers >= least) for least in (1, 3)]
    assert counts[0] > counts[1] > 0


def test_the_uncertainty_follows_the_condition(site):
    with opened(site / VIEWER) as page:
        before = drawn(page, "#uncertainty")[5:200]
        page.press("#condition", "End")
        assert (drawn(page, "#uncertainty")[5:200] != before).any()


def test_without_webgl_the_still_pictures_remain(site):
    with opened(site / VIEWER, ["--disable-3d-apis"]) as page:
        assert page.is_visible("#no-webgl")
        assert not page.is_visible("#stage")
        assert page.locator("#stills img:visible").count() >= 3


def test_pictures_that_the_browser_takes_away_leave_no_names_behind(site):
    with opened(site / VIEWER) as page:
        settled(page).evaluate("views[0].view.gl.getExtension('WEBGL_lose_context').loseContext()")
        page.wait_for_selector("#broken")
        assert not page.is_visible("#stage")
        assert page.locator("#stills img:visible").count() == 6


def test_a_photograph_is_one_upright_picture_in_colour_and_needs_no_webgl(tmp_path):
    (study := tmp_path / "study.yaml").write_text("conditions: [clean]\n")
    raw = photo_sites.write_cohort(tmp_path / "raw", 1, 1)
    photo_sites.write_results(raw, tmp_path, study)
    with opened(tmp_path / VIEWER, ["--disable-3d-apis"]) as page:
        visit(page, layer="none", at="60,50,0")
        picture = drawn(page, "#masks .photo")
        assert picture.shape[1] / picture.shape[0] == pytest.approx(72 / 56, 0.01)
        assert picture[20, 20] == pytest.approx(0.85 * np.array(photo_sites.CORNER), abs=3)
        page.locator("#masks .photo").locator("..").click(position={"x": 20, "y": 1})
        text = settled(page).inner_text("body")
        assert re.search(r"Pixel [23], 0\. Reference: 0", text)
        assert not re.search(r"(?i)\b(slice|plane|voxel|scan|mm|RAS|axial)\b", text)


def test_a_volume_of_one_slice_shows_its_own_plane_alone(tmp_path):
    mask = np.zeros((30, 1, 24), np.uint8)
    mask[5:12, 0, 14:20] = 1
    save(tmp_path / "raw/labelsTr/one.nii.gz", mask)
    save(tmp_path / "raw/imagesTr/one_0000.nii.gz", 50 + 100 * mask)
    save(tmp_path / "pred/one.nii.gz", np.roll(mask, 2, 0))
    (tmp_path / "raw/task.yaml").write_text("channels: [T2]\nlabels: {cyst: 1}\n")
    app.evaluate(tmp_path / "pred", labels=tmp_path / "raw", out=tmp_path / "res", workers=1)
    with opened(tmp_path / VIEWER) as page:
        tiles = settled(page).locator("#masks .tile:visible")
        assert tiles.evaluate_all("all => all.map(each => each.className)") == ["tile coronal"]
        assert not page.locator("#slice").is_visible()

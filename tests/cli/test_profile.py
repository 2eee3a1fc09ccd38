import dataclasses
import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

from xnnlower import tools

MARKUP = '</td></script><img src=x onerror="document.title=1">&amp; é'


def test_totals_and_trace_agree_with_the_operators(xnnlower, files, tmp_path):
    report = xnnlower("profile", files / "cnn.pte", "--trace", "trace.json", "--html", "page.html", "--json").json
    for totals in (report["operators"], report["kinds"], report["modules"]):
        assert sum(row["milliseconds"] for row in totals) == pytest.approx(report["milliseconds"])
    assert {"0", "5"} <= {total["name"] for total in report["modules"]}
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events] == [row["name"] for row in report["operators"]]
    assert events[-1]["ts"] + events[-1]["dur"] == pytest.approx(1000 * report["milliseconds"])
    assert "<title>cnn.pte" in (tmp_path / "page.html").read_text()


def test_partly_delegated_file_lists_its_delegates_and_times_the_whole(files, one_process):
    report = tools.profile(files / "error_function.pte", runs=2)
    steps = dict.fromkeys(row.op or row.name for row in report.operators)
    assert list(steps) == ["aten.sin.default", "aten::erf.out", "aten.relu.default"]
    assert "On ExecuTorch's runtime the method takes" in report.notes[0]


@pytest.mark.skipif(shutil.which("chromium") is None, reason="there is no chromium on PATH")
def test_page_in_a_browser(files, tmp_path):
    measured = tools.profile(files / "cnn.pte")
    rows = [
        dataclasses.replace(measured.operators[0], milliseconds=milliseconds, module=module)
        for milliseconds, module in ((9.0, "layer10"), (10.0, "layer9"), (5.0, MARKUP))
    ]
    modules = [dataclasses.replace(measured.modules[0], name=row.module, milliseconds=row.milliseconds) for row in rows]
    report = dataclasses.replace(measured, milliseconds=24.0, operators=rows, modules=modules[1:])
    path = tmp_path / "page.html"
    path.write_text(report.to_html(), encoding="utf-8")

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(path.as_uri())

        def column(number):
            return page.locator(f"tbody td:nth-child({number})").all_text_contents()

        assert column(3) == ["10.000", "9.000", "5.000"]
        page.get_by_role("button", name="ms").click()
        assert column(3) == ["5.000", "9.000", "10.000"]
        page.get_by_role("button", name="Module").click()
        assert column(6) == [MARKUP, "layer9", "layer10"]

        chart = page.locator("section", has_text="Time by module")
        longest, half = (bar.bounding_box()["width"] for bar in chart.locator(".track span").all())
        assert longest > 100 and half == pytest.approx(longest / 2, abs=1)
        assert chart.locator(".label").last.get_attribute("title") == MARKUP
        assert page.locator("img").count() == 0
        assert (requests, errors) == ([path.as_uri()], [])

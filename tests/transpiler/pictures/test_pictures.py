import json
from xml.etree import ElementTree

import pytest

from transpiler.pictures import Span, chrome_trace, draw_svg, draw_terminal

# As a real run records them: unsorted, from an arbitrary origin, with overlapping transfers.
SPANS = [
    Span(1, "F", 1, 0, 100.25, 100.5),
    Span(0, "F", 0, 0, 100.0, 100.25),
    Span(1, "RECV", 1, 0, 100.0, 100.375),
    (0, "update", None, None, 100.5, 101.0),
]


def test_terminal_draws_to_scale():
    lines = draw_terminal(SPANS, width=27).plain.splitlines()
    assert lines[:3] == [
        "rank 0 F0   ·····update    ",
        "rank 1 ~~~~~F0   ··········",
        "       0                1 s",
    ]


def test_svg_draws_to_scale():
    bars = {
        bar[0].text: (float(bar.get("x")), float(bar.get("width")))
        for bar in ElementTree.fromstring(draw_svg(SPANS)).findall("{*}rect")
        if len(bar)
    }
    assert len(bars) == 4
    origin, quarter = bars["F, stage 0, micro-batch 0: 0 s to 0.25 s"]
    assert bars["update: 0.5 s to 1 s"] == pytest.approx((origin + 2 * quarter, 2 * quarter), abs=2)


def test_trace_is_in_microseconds_with_transfers_on_their_own_thread():
    events = [each for each in json.loads(chrome_trace(SPANS))["traceEvents"] if each["ph"] == "X"]
    assert [tuple(each[key] for key in ("name", "pid", "tid", "ts", "dur")) for each in events] == [
        ("F0", 0, 0, 0, 250_000),
        ("update", 0, 0, 500_000, 500_000),
        ("RECV0", 1, 2, 0, 375_000),
        ("F0", 1, 0, 250_000, 250_000),
    ]


def test_text_stays_text():
    name = '[red]<b a="1">&'
    spans = [Span(0, name, None, None, 0, 1)]
    texts = ElementTree.fromstring(draw_svg(spans, title=name)).findall("{*}text")
    assert [each.text for each in texts].count(name) == 3  # title, bar and legend
    assert draw_terminal(spans).plain.count(name) == 2


@pytest.mark.parametrize("spans", [[], [Span(0, "F", 0, 0, 1.0, 1.0)]])
def test_a_step_of_no_length_can_be_drawn(spans):
    assert "0 ms" in draw_terminal(spans).plain
    assert ElementTree.fromstring(draw_svg(spans)).tag.endswith("svg")
    assert len(json.loads(chrome_trace(spans))["traceEvents"]) == 3 * len(spans)

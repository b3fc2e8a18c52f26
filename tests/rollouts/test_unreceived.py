"""An attempt that its client gave up on, while the server noticed nothing."""

import pytest

import streamtap

from .scenes import HI, MORE, again, chat, reasons, request, served, trained


def side(name, exchange):
    return {"side": name, "exchange": exchange}


def gave_up(*messages, **labels):
    return streamtap.Capture(request=request(*messages), labels={"rollout": "r", **labels}).close()


def engine(text, exchange):
    return [chat([HI], text, labels=side("served", exchange))]


def proxy(text, exchange):
    front = served([HI], text, labels=side("served", exchange))
    return [front, chat([HI], text, labels=side("upstream", exchange))]


@pytest.mark.parametrize("server", [engine, proxy])
def test_the_agents_own_record_shows_it(server):
    lost, used = server("Lost", "1"), server("Used", "2")
    records = *lost, *used, again(used[0])
    assert trained(gave_up(HI), *records) == ["Used|"]
    assert reasons(gave_up(HI), *records) == ["not_served"]
    for unrelated in (gave_up(MORE), gave_up(HI, rollout="other")):
        assert trained(unrelated, *records) == ["Lost|", "Used|"]


@pytest.mark.parametrize("server", [engine, proxy])
def test_an_outer_tiers_record_shows_it(server):
    lost, used = server("Lost", "1"), server("Used", "2")
    outer = gave_up(HI, **side("upstream", "o")), again(used[0], side("upstream", "o"))
    front = served([HI], "Used", labels=side("served", "o"))
    assert trained(*lost, *used, *outer, front) == ["Used|"]


@pytest.mark.parametrize("retried_in", ["1", "2"])
def test_a_proxys_failed_attempt_says_nothing_of_its_own_client(retried_in):
    assert trained(gave_up(HI, **side("upstream", "1")), *proxy("Used", retried_in)) == ["Used|"]

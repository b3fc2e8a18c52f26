"""A record outside the ledger: as JSON, and pickled under its classes' old module names."""

import json
import pickle
from pathlib import Path

import pytest

import streamtap
from tests.corpus import CASES, assert_as_expected, capture

HERE = Path(__file__).parent


@pytest.mark.filterwarnings("ignore")
def test_json_loses_nothing_of_any_record():
    odd = list(streamtap.read(HERE / "v1" / "runs"))  # NaN, a lone surrogate, a tuple, 2**80
    for record in [*odd, *(capture(case.body, request=case.request) for case in CASES.values())]:
        text = record.to_json()
        json.loads(text, parse_constant=pytest.fail)
        assert "\n" not in text and streamtap.Record.from_json(text) == record


@pytest.mark.parametrize("text", ["", "[]", "{", '{"id": 7}'])
def test_other_text_is_refused(text):
    with pytest.raises(streamtap.Error, match=r"not what Record\.to_json writes"):
        streamtap.Record.from_json(text)


def test_records_pickled_by_the_first_release_load():
    for name, record in pickle.loads((HERE / "v1-records.pickle").read_bytes()).items():
        assert_as_expected(record, CASES[name])
        assert streamtap.Record.from_json(record.to_json()) == record

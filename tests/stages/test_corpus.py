import pytest

from tests.corpus import CASES, assert_as_expected, capture


@pytest.mark.parametrize("name", CASES)
def test_a_recorded_stream_gives_the_expected_record(name):
    case = CASES[name]
    assert_as_expected(capture(case.body, request=case.request), case)
    reads = [case.body[at : at + 97] for at in range(0, len(case.body), 97)]
    assert_as_expected(capture(*reads, request=case.request), case)

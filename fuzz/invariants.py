"""What must hold for any bytes at all. Hypothesis and atheris check the same things."""

import warnings
from contextlib import suppress

import streamtap
from tests.corpus import capture, codes, timeless

from .oracle import assert_explained


def check_body(chunks, **options):
    """A tap yields the very same chunks and one record, which the cuts do not affect.

    Nothing at all may be raised: strict mode raises only for streamtap's own faults.
    """
    with streamtap.tap(chunks, strict=True, **options) as stream:
        assert all(got is sent for got, sent in zip(stream, chunks, strict=True))
    assert_explained(stream.record)
    uncut = capture(b"".join(chunks), **options)
    # As text, because a server's own JSON may hold a NaN, which equals nothing.
    assert repr(timeless(stream.record)) == repr(timeless(uncut))


def check_log(content):
    """A file gives records, or `streamtap.Error`."""
    with suppress(streamtap.Error), warnings.catch_warnings(action="ignore"):
        for record in streamtap.replay(content):
            assert "capture_fault" not in codes(record), record.findings
            assert_explained(record)

"""A recorded stream, and what the tests expect of it."""

import streamtap
from tests.corpus import CASES

CASE = CASES["vllm-chat-basic"]
BODY = CASE.body
REQUEST = CASE.request
EVENTS = [event + b"\n\n" for event in BODY.split(b"\n\n")[:-1]]
TOKEN_IDS = CASE.expected["record"]["choices"][0]["token_ids"]
WHOLE = CASES["vllm-chat-whole"].body
SECRET = "sk-hunter2-not-for-disk"


def assert_exact(record):
    (choice,) = record.choices
    assert (record.status, choice.verdict, choice.aligned) == ("complete", "exact", True)
    assert list(choice.token_ids) == TOKEN_IDS


def assert_cut(record):
    (choice,) = record.choices
    assert (record.status, choice.verdict) == ("truncated", "partial")
    assert 0 < len(choice.token_ids) < len(TOKEN_IDS)
    assert list(choice.token_ids) == TOKEN_IDS[: len(choice.token_ids)]


def message_of(record, code):
    (message,) = [finding.message for finding in record.findings if finding.code == code]
    return message


class Store:
    """A strict ledger, and checks on what reached its files."""

    def __init__(self, path, **options):
        self.path = path
        self.ledger = streamtap.Ledger(path, **{"strict": True, "commit_timeout": 30} | options)

    def so_far(self):
        """The finished records that a reader sees now, with the ledger still open."""
        return [record for record in streamtap.read(self.path) if not _is_hole(record)]

    def records(self):
        self.ledger.close()
        assert SECRET.encode() not in b"".join(f.read_bytes() for f in self.path.iterdir())
        records = list(streamtap.read(self.path))
        assert not any(map(_is_hole, records))
        return records

    def only(self):
        (record,) = self.records()
        return record


def _is_hole(record):
    return any(finding.code == "record_missing" for finding in record.findings)

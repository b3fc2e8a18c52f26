"""The one decompressor, against each format's own compressor."""

import bz2
import gzip
import lzma
import random

import brotli
import pytest
import zstandard

from streamtap._wire.codings import Undecodable, decoder_for
from streamtap._wire.files import coding_of, expand

FILES = {"gzip": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
FILES["zstd"] = zstandard.compress
TEXT = random.Random(0).randbytes(3000).hex().encode() + b" " * 700_000
each_file = pytest.mark.parametrize(("coding", "compress"), FILES.items(), ids=FILES)


@each_file
def test_joined_and_padded_files_are_read_whole_however_they_are_cut(coding, compress):
    padding = bytes(600 if coding in ("gzip", "zstd") else 0)
    data = compress(TEXT) + padding + compress(b"more") + padding
    assert coding_of(data[:8]) == coding
    for size in (7, len(data)):
        chunks = [data[start : start + size] for start in range(0, len(data), size)]
        assert b"".join(expand(chunks, coding)) == TEXT + b"more"


@each_file
def test_a_cut_or_damaged_file_is_refused_after_what_it_holds(coding, compress):
    for tail, reason in (
        (compress(TEXT)[:-5], "cut short"),
        (b"plain text, not this", "not valid"),
    ):
        pieces = expand([compress(b"first") + tail], coding)
        assert next(pieces) == b"first"
        with pytest.raises(Undecodable, match=reason):
            list(pieces)


@each_file
def test_a_failing_disk_is_not_taken_for_bad_data(coding, compress):
    def chunks():
        yield compress(TEXT)[:100]
        raise OSError("Input/output error")

    with pytest.raises(OSError, match="Input/output"):
        list(expand(chunks(), coding))


@pytest.mark.parametrize(
    ("coding", "compress"),
    [("gzip", gzip.compress), ("zstd", zstandard.compress), ("br", brotli.compress)],
)
def test_a_body_may_expand_to_its_limit_and_no_further(coding, compress):
    body = compress(TEXT)
    assert decoder_for(coding, limit=len(TEXT))(body) == TEXT
    with pytest.raises(Undecodable, match="expands"):
        decoder_for(coding, limit=len(TEXT) - 1)(body)

"""The ways in which people save a response body. Each takes and returns bytes."""

import bz2
import gzip
import io
import lzma

import streamtap
from streamtap._replay import Limits, Options, logs_in, replay_all

HEADERS = [b"HTTP/1.1 200 OK", b'nel: {"report_to":"cf","max_age":60}', b"x-data: {", b""]


def _each_line(body, change):
    return b"".join(change(at, line) + b"\n" for at, line in enumerate(body.splitlines()))


def _stamp(at):
    level = (b"INFO", b"DEBUG", b"WARNING")[at % 3]
    return b"2026-03-01 10:%02d:%02d,%03d %b " % (at // 60 % 60, at % 60, at % 1000, level)


def crlf(body):
    return b"".join(line + b"\r\n" for line in body.splitlines())


def powershell(body):
    return crlf(body).decode().encode("utf-16")


def curl_i(body):
    return b"HTTP/1.1 100 Continue\r\n\r\n" + b"\r\n".join(HEADERS) + b"\r\n" + body


def curl_v(body):
    opening = b"*   Trying 127.0.0.1:8000...\n> POST /v1/x HTTP/1.1\r\n> \r\n} [90 bytes data]\n"
    headers = b"".join(b"< %b\r\n" % line for line in HEADERS)
    # Output is buffered and remarks are not, so they land in the middle of a line.
    middle = len(body) // 2
    closing = b"* Connection #0 to host localhost left intact\n"
    return opening + headers + b"{ [5 bytes data]\n" + body[:middle] + closing + body[middle:]


def bare_payloads(body):
    if not body.startswith((b"data:", b"event:", b":")):
        return body
    lines = [line[5:].strip() for line in body.splitlines() if line.startswith(b"data:")]
    return b"".join(line + b"\n" for line in lines)


def printed_lines(body):
    return _each_line(body, lambda at, line: repr(line).encode())


def printed_chunks(body):
    return b"".join(b"%r\n" % body[at : at + 97] for at in range(0, len(body), 97))


def logged(body):
    return _each_line(body, lambda at, line: (_stamp(at) + line) if line else _stamp(at).rstrip())


def logged_among_other_lines(body):
    def log(at, line):
        other = b'\x1b[32m%bapp: metrics {"queue": 3}\x1b[0m\n' % _stamp(at)
        return other * line.startswith(b"data: {") + b"[%b] [client] %b" % (_stamp(at), line)

    return _each_line(body, log)


FORMS = {
    "crlf": crlf,
    "cr": lambda body: b"\r".join(body.splitlines()),
    "bom": lambda body: b"\xef\xbb\xbf" + body,
    "powershell": powershell,
    "utf-16 with no mark": lambda body: body.decode().encode("utf-16-be"),
    "utf-32 with no mark": lambda body: body.decode().encode("utf-32-be"),
    "after copytruncate": lambda body: bytes(300_000) + body,
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "gzip of utf-16": lambda body: gzip.compress(powershell(body)),
    "title": lambda body: b"[run 3] Response data: caf\xe9 {draft}\n=====\n" + body,
    "command above": lambda body: b'$ curl $URL -d \'{"model": "m", "stream": true}\'\n' + body,
    "no last newline": bytes.rstrip,
    "curl -i": curl_i,
    "curl -v": curl_v,
    "curl -v under a title": lambda body: b"$ curl -v ...\n" + curl_v(body),
    "no blank lines": lambda body: b"\n".join(filter(None, body.splitlines())),
    "indented": lambda body: _each_line(body, lambda at, line: b"    " + line + b"  "),
    "bare payloads": bare_payloads,
    "printed lines": printed_lines,
    "printed chunks": printed_chunks,
    "printed with a remark": lambda body: printed_lines(body).replace(b"}'\n", b"}' (9 bytes)\n"),
    "logged": logged,
    "logged among other lines": logged_among_other_lines,
    "printed and logged": lambda body: logged(printed_lines(body)),
}


class Trickle:
    """A file that gives a few bytes at each read."""

    def __init__(self, content, size):
        self._file, self._size = io.BytesIO(content), size

    def read(self, size):
        return self._file.read(self._size)


def replay_within(source, **limits):
    """`streamtap.replay`, with limits that a small log can reach."""
    options = Options(None, {}, None, strict=True, limits=Limits(**limits))
    for result in replay_all(logs_in(source), options, lambda record: record):
        assert not isinstance(result, Exception), result
        if isinstance(result, streamtap.Record):
            yield result

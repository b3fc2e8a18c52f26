"""A store that several workers share, each through a disk of its own that can misbehave."""

import threading


class Disk:
    """`before_write` is given the marks and the records, and may block or raise."""

    def __init__(self, other=None):
        self.calls, self.entries = (other.calls, other.entries) if other else ({}, [])
        self.before_write = lambda marks, records: None
        self.storing, self.go_on = threading.Event(), threading.Event()

    def hang_on_first_record(self):
        def hang(marks, records):
            if records:
                self.storing.set()
                assert self.go_on.wait(20)

        self.before_write = hang

    def write(self, marks, records):
        self.before_write(marks, records)
        for mark in marks:
            self.calls.setdefault(mark.id, mark)
        self.calls.update({record.id: record for record in records})

    def read(self, rollout=None):
        calls = list(self.calls.values())
        return [call for call in calls if rollout in (None, call.labels.get("rollout"))]

    def write_episodes(self, entries):
        self.entries.extend(entries)

    def read_episodes(self):
        return list(self.entries)

    def close(self):
        pass

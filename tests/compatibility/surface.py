"""Everything public, one fact to a line. Run this module to add new facts to `surface.txt`."""

import inspect
from pathlib import Path

import msgspec

import streamtap
from streamtap._cli import COMMANDS, build_parser

PROMISED = Path(__file__).with_name("surface.txt")
# Protocols, and classes that only streamtap makes. Their constructors are free to change.
NOT_CALLED_BY_USERS = (
    *(
        streamtap.Sink,
        streamtap.stages.Stage,
        streamtap.Rollout,
        streamtap.Episode,
        streamtap.Group,
    ),
    *(streamtap.SyncTap, streamtap.AsyncTap, streamtap.DualTap),
)


def _parameters(name, function):
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return
    for position, parameter in enumerate(p for p in parameters if p.name != "self"):
        if parameter.name.startswith("_"):
            continue
        yield f"{name}({parameter.name})"
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name}({parameter.name}) is argument {position}"
        if parameter.default is not parameter.empty:
            yield f"{name}({parameter.name}) defaults to {parameter.default!r}"


def _members(name, kind):
    for member in (member for member in dir(kind) if not member.startswith(("_", "test_"))):
        if not hasattr(Exception, member):
            yield f"{name}.{member}"
            if inspect.isfunction(value := getattr(kind, member)):
                yield from _parameters(f"{name}.{member}", value)


def _python():
    for module in (streamtap, streamtap.stages, streamtap.testing):
        for name, value in ((f"{module.__name__}.{n}", getattr(module, n)) for n in module.__all__):
            yield name
            if inspect.isclass(value):
                yield from _members(name, value)
            if value not in NOT_CALLED_BY_USERS:
                yield from _parameters(name, value)
    # These come back from calls, and have no public class or are set for each instance.
    (rollout,) = streamtap.rollouts([streamtap.Record(id="a")])
    yield from (f"streamtap.Rollout.{name}" for name in vars(rollout) if name[0] != "_")
    yield from _members("streamtap.tap()", type(streamtap.tap([])))
    yield from _members("token_ids", msgspec.inspect.type_info(streamtap.Sample).fields[1].type.cls)


def _commands():
    (commands,) = build_parser(list(COMMANDS))._subparsers._group_actions
    for command, parser in commands.choices.items():
        for action in parser._actions:
            for flag in action.option_strings or [action.metavar]:
                yield f"streamtap {command} {flag}"
                yield from (f"streamtap {command} {flag} {value}" for value in action.choices or ())


def surface():
    return {*_python(), *_commands()}


def promised():
    return set(PROMISED.read_text().splitlines())


if __name__ == "__main__":
    PROMISED.write_text("".join(f"{line}\n" for line in sorted(promised() | surface())))

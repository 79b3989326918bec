"""The public surface is pinned in public-api.txt. A line there may gain an optional argument, but
must never go or change otherwise. To record additions, run this file with Python."""

import argparse
import difflib
import inspect
import re
from pathlib import Path

import cysinga
import cysinga.sklearn
from cysinga import _cli
from cysinga._utils.hints import Instead

PINNED = Path(__file__).with_name("public-api.txt")
ONLY_EXPLAIN = {"cysinga.layer.Parameter.data", "cysinga.layer.Buffer.data"}  # these raise


def signature(function):
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return ""
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return re.sub(r"dtype\('(\w+)'\)", r"\1", str(inspect.Signature(bare)))


def class_lines(name, cls, public_classes):
    """A member that it inherits from a public class is listed there."""
    bases = [base for base in cls.__mro__[1:] if base in public_classes or not is_ours(base)]
    inherits = f": {bases[0].__name__}" if bases[0] is not object else ""
    yield f"{name}{signature(cls.__init__)}{inherits}"
    members = set(dir(cls)).difference(*map(dir, bases))
    members |= set(re.findall(r"^ +(\w+): ", (cls.__doc__ or "").partition("Attributes:")[2], re.M))
    if issubclass(cls, cysinga.layer.Layer) and cls.forward is not getattr(bases[0], "forward", 0):
        members.add("forward")
    for member in sorted(members):
        value = inspect.getattr_static(cls, member, None)
        explains = f"{name}.{member}" in ONLY_EXPLAIN or isinstance(value, Instead)
        is_inherited = member.endswith("_request")  # scikit-learn adds these
        if not member.startswith("_") and not explains and not is_inherited:
            is_function = inspect.isfunction(inspect.unwrap(value))
            yield f"{name}.{member}{signature(value) if is_function else ''}"


def is_ours(member):
    return (getattr(member, "__module__", None) or "").startswith("cysinga")


def public_members(module):
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.ismodule(member):
            yield from public_members(member)
        else:
            yield f"{module.__name__}.{name}", member


def command_lines():
    parser = _cli._parser()
    (commands,) = (x for x in parser._actions if isinstance(x, argparse._SubParsersAction))
    for name, command in commands.choices.items():
        for action in command._actions:
            yield f"$ cysinga {name} {' '.join(action.option_strings) or action.dest.upper()}"


def surface():
    members = dict(public_members(cysinga)) | dict(public_members(cysinga.onnx.backend))
    members |= dict(public_members(cysinga.sklearn))
    classes = {member for member in members.values() if inspect.isclass(member)}
    lines = list(command_lines())
    for name, member in members.items():
        if inspect.isclass(member):
            lines += class_lines(name, member, classes)
        else:
            lines.append(name + (signature(member) if inspect.isroutine(member) else ""))
    return sorted(lines)


def test_the_public_surface_is_as_pinned():
    changes = difflib.ndiff(PINNED.read_text("utf-8").splitlines(), surface())
    assert [line for line in changes if line[0] in "+-"] == []


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()), "utf-8")

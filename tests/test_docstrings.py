"""The examples in the public docstrings print what they say, and most names have one."""

import doctest
import functools
import inspect

import numpy as np
import pytest

import cysinga as cs
import cysinga.sklearn

MODULES = {name: member for name in cs.__all__ if inspect.ismodule(member := getattr(cs, name))}
IMPORTED = {"np": np, "cs": cs, **MODULES}  # docs/api.md states these


def own_docstring(member):
    """Not that of a base class, nor that of an object's type."""
    if isinstance(member, property | functools.cached_property) or inspect.isroutine(member):
        return member.__doc__ or ""
    if inspect.isclass(member) or inspect.ismodule(member):
        return vars(member).get("__doc__") or ""
    docstring = member.__doc__
    return docstring if isinstance(docstring, str) and docstring != type(member).__doc__ else ""


def has_example(member):
    return ">>>" in own_docstring(member)


def public_names(module):
    """The module, its names, and their members, also those from private base classes."""
    yield module.__name__, module
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.ismodule(member):
            yield from public_names(member)
            continue
        yield f"{module.__name__}.{name}", member
        for attribute in dir(member) if inspect.isclass(member) else ():
            if not attribute.startswith("_") or attribute.endswith("__"):
                method = inspect.getattr_static(member, attribute, None)
                yield f"{module.__name__}.{name}.{attribute}", method


def examples():
    """Each docstring comes once, under the shortest of the names that have it."""
    names = [*public_names(cs), *public_names(cs.onnx.backend), *public_names(cysinga.sklearn)]
    found = {}
    for name, member in sorted(names, key=lambda pair: pair[0].count(".")):
        if has_example(member):
            found.setdefault(own_docstring(member), name)
    return {name: docstring for docstring, name in found.items()}


EXAMPLES = examples()


@pytest.mark.parametrize("name", sorted(EXAMPLES))
def test_the_example_prints_what_it_says(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cs.seed(0)
    test = doctest.DocTestParser().get_doctest(EXAMPLES[name], dict(IMPORTED), name, None, None)
    report = []
    failed, attempted = doctest.DocTestRunner(verbose=False).run(test, out=report.append)
    assert not failed, "".join(report)
    assert attempted


def test_functions_classes_and_methods_are_found():
    assert {"cysinga.zoo.mlp", "cysinga.opt.SGD", "cysinga.data.Dataset.split"} <= EXAMPLES.keys()


@pytest.mark.parametrize("name", ["functional", "layer", "loss", "opt", "data", "zoo"])
def test_two_in_three_names_have_an_example(name):
    module = MODULES[name]
    lacking = [each for each in module.__all__ if not has_example(getattr(module, each))]
    assert 3 * len(lacking) <= len(module.__all__), lacking

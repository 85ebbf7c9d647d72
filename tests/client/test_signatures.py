"""The public signatures, as docs/reference.md, `inspect` and `help` present them."""

import ast
import inspect
import pickle
import pydoc
import re
import typing
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import numpy as np
import pytest
from helpers.handles import HANDLE_TYPES, open_handle
from numpy.typing import NDArray

import shardivf

REFERENCE = (Path(__file__).parents[2] / "docs" / "reference.md").read_text()
METHOD_TABLE = re.search(r"^\| Method \|.*?\n\n", REFERENCE, re.DOTALL | re.MULTILINE)[0]
DOCUMENTED_PARAMETERS = {
    name: parameters
    for name, parameters in re.findall(r"`(\w+)\(([^`]*)\)`", METHOD_TABLE)
    if name != "len"
}
RETURN_TYPES = {
    "upsert": None,
    "insert": None,
    "set_metadata": int,
    "delete": int,
    "get": shardivf.Records,
    "count": int,
    "contains": bool,
    "search": shardivf.Hits,
    "range_search": shardivf.RangeHits,
    "explain": shardivf.Plan,
    "tune": shardivf.Curve,
    "optimize": None,
    "purge": None,
    "resize": None,
    "snapshot": None,
    "stats": shardivf.Stats,
    "centroids": NDArray[np.float32],
    "close": None,
}


def get_method(handle_class, name):
    is_operator = (handle_class, name) == (shardivf.Index, "contains")
    return getattr(handle_class, "__contains__" if is_operator else name)


def parse_parameters(text):
    """Return the name and default of each parameter that `text` names."""
    parameters = []
    for parameter in text.split(", "):
        name, _, default = parameter.partition("=")
        if name.isidentifier():
            default_value = ast.literal_eval(default) if default else inspect.Parameter.empty
            parameters.append((name, default_value))
    return parameters


@pytest.mark.parametrize("handle_class", [shardivf.Index, shardivf.AsyncIndex])
def test_reference_lists_every_public_method(handle_class):
    methods = {
        name
        for name, _ in inspect.getmembers(handle_class, inspect.isfunction)
        if not name.startswith("_")
    }
    assert methods | {"contains"} == DOCUMENTED_PARAMETERS.keys()


@pytest.mark.parametrize("handle_class", [shardivf.Index, shardivf.AsyncIndex])
@pytest.mark.parametrize("name", DOCUMENTED_PARAMETERS)
def test_signature_matches_the_reference(handle_class, name):
    method = get_method(handle_class, name)
    _, *parameters = inspect.signature(method).parameters.values()
    positional = [
        parameter for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
    ]
    documented = DOCUMENTED_PARAMETERS[name]
    actual = [(parameter.name, parameter.default) for parameter in positional]
    assert actual == parse_parameters(documented)
    assert (len(parameters) > len(positional)) == documented.endswith("...")
    for option in parameters[len(positional) :]:
        assert f"`{option.name}=" in REFERENCE


@pytest.mark.parametrize(
    ("handle_class", "iterator_type"),
    [(shardivf.Index, Iterator), (shardivf.AsyncIndex, AsyncIterator)],
)
@pytest.mark.parametrize("name", DOCUMENTED_PARAMETERS)
def test_signature_has_a_plain_self_and_the_real_return_type(handle_class, iterator_type, name):
    method = get_method(handle_class, name)
    expected_type = iterator_type[shardivf.Records] if name == "scan" else RETURN_TYPES[name]
    signature = inspect.signature(method)
    assert str(signature.parameters["self"]) == "self"
    assert signature.return_annotation == expected_type
    assert typing.get_type_hints(method)["return"] == (expected_type or type(None))


@pytest.mark.parametrize("handle_class", [shardivf.Index, shardivf.AsyncIndex])
@pytest.mark.parametrize("name", DOCUMENTED_PARAMETERS)
def test_docstring_describes_the_parameters_result_and_exceptions(handle_class, name):
    method = get_method(handle_class, name)
    signature = inspect.signature(method)
    _, *parameter_names = signature.parameters
    docstring = inspect.getdoc(method)
    for parameter_name in parameter_names:
        assert re.search(rf"^    (\w+, )*{parameter_name}(, \w+)*: ", docstring, re.MULTILINE)
    assert ("Returns:" in docstring) == (signature.return_annotation is not None)
    assert ("Raises:" in docstring) == bool(parameter_names)


@pytest.mark.parametrize("handle_class", [shardivf.Index, shardivf.AsyncIndex])
def test_help_shows_no_internal_types(handle_class):
    assert "-> shardivf.Hits" in pydoc.render_doc(handle_class.search, renderer=pydoc.plaintext)
    class_help = pydoc.render_doc(handle_class, renderer=pydoc.plaintext)
    assert "Generator" not in class_help
    assert "HasMetric" not in class_help


@pytest.mark.parametrize("name", shardivf.__all__)
def test_public_name_reports_the_root_module_and_can_be_pickled(name):
    public_object = getattr(shardivf, name)
    assert public_object.__module__ == "shardivf"
    assert pickle.loads(pickle.dumps(public_object)) is public_object


def test_results_and_errors_can_be_pickled(open_index):
    index = open_index()
    index.upsert([1, 2], [[1, 0], [2, 0]])
    for result in (index.search([0, 0]), index.get(1), index.stats(), shardivf.Error("message")):
        assert repr(pickle.loads(pickle.dumps(result))) == repr(result)


@pytest.mark.parametrize("handle_type", HANDLE_TYPES)
def test_documented_arguments_work_by_position(handle_type, tmp_path):
    with open_handle(handle_type, str(tmp_path / "index")) as index:
        index.upsert([1, 2, 3], [[1, 0], [2, 0], [3, 0]], [{"n": 1}, {"n": 2}, {"n": 2}])
        index.upsert(4, [4, 0], {"n": 4}, {"n": 1})
        assert index.set_metadata(4, {"m": 0}, True) == 1
        assert index.get([1, 4], False, True).metadata == [{"n": 4, "m": 0}]
        assert [records.ids.tolist() for records in index.scan({"n": 2}, 1)] == [[2], [3]]
        assert index.range_search([0, 0], 100, 1).ids.tolist() == [2]
        assert index.delete([3, 4], {"n": 2}) == 1

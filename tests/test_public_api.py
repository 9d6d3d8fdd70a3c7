"""The public library is documented in full, its examples run, and it refuses misspelt keywords."""

import dataclasses
import doctest
import inspect
import re
import shutil
import typing
from pathlib import Path

import numpy
import pandas
import pytest

import opperf_ml
from opperf_ml import Predictor, StepModel, tiling, workflows
from opperf_ml.tracking import pyfunc

EXAMPLES = Path(__file__).parents[1] / "examples"
MAIN_CALLS = [
    "opperf_ml.predict",
    "opperf_ml.estimate",
    "opperf_ml.simulate",
    "opperf_ml.Predictor",
    "opperf_ml.StepModel",
    "tiling.pp_matmul",
    "workflows.compare",
    "workflows.evaluate",
    "workflows.explain",
    "workflows.export",
    "workflows.import_files",
    "workflows.plan",
    "workflows.predict_table",
    "workflows.sample",
    "workflows.status",
    "workflows.sweep",
    "workflows.train",
]


def exported():
    """Every public function and class, by the name that a user writes."""
    objects = {"pyfunc.BundleModel": pyfunc.BundleModel}
    for module in (opperf_ml, workflows, tiling):
        prefix = module.__name__.removeprefix("opperf_ml.")
        objects |= {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}
    return {name: value for name, value in objects.items() if callable(value)}


def is_ours(value):
    return str(getattr(value, "__module__", None)).startswith("opperf_ml")


def is_result(cls):
    """Tell whether a class is one that users receive, rather than one that they construct."""
    return dataclasses.is_dataclass(cls) or issubclass(cls, dict | tuple | Exception)


def members(kind):
    """The public methods, or the public properties, of every exported class."""
    functions = {}
    for class_name, cls in CLASSES.items():
        for name, member in inspect.getmembers(cls, kind):
            function = member.fget if isinstance(member, property) else member
            if is_ours(function) and not name.startswith("_"):
                functions[f"{class_name}.{name}"] = function
    return functions


EXPORTED = exported()
CLASSES = {name: value for name, value in EXPORTED.items() if inspect.isclass(value)}
RESULTS = {name: cls for name, cls in CLASSES.items() if is_result(cls)}
CALLS = {name: value for name, value in EXPORTED.items() if name not in RESULTS}
CALLS |= members(inspect.isroutine)
PROPERTIES = members(inspect.isdatadescriptor)
RETURNING = {name: call for name, call in CALLS.items() if name not in CLASSES} | PROPERTIES
EVERYTHING = RESULTS | CALLS | PROPERTIES


def docstring(value):
    """A class's docstring goes on in that of its `__init__`, if we wrote one."""
    text = inspect.cleandoc(value.__doc__ or "")
    if inspect.isclass(value) and is_ours(value.__init__):
        text += "\n\n" + inspect.cleandoc(value.__init__.__doc__ or "")
    return text


def section(value, title):
    """The indented lines under a heading such as "Args:"."""
    pattern = rf"^{title}:\n((?:(?:    .*)?(?:\n|\Z))+)"
    return "\n".join(re.findall(pattern, docstring(value), re.MULTILINE))


def entries(value, title):
    """The names that a section describes, as in "name: words" or "**name: words"."""
    return set(re.findall(r"^    \*{0,2}(\w+):\s+\S", section(value, title), re.MULTILINE))


def parameters(call):
    signature = inspect.signature(call)
    return [parameter for name, parameter in signature.parameters.items() if name != "self"]


def annotations(value):
    # The library imports pandas only when it needs it, so it names its types in strings.
    return typing.get_type_hints(value, localns={"pandas": pandas, "pd": pandas})


def fields(cls):
    return {name: hint for name, hint in annotations(cls).items() if not name.startswith("_")}


def is_or_holds_any(hint):
    """Tell whether a type says nothing. A JSON-like record says enough, as does an array."""
    if hint == dict[str, typing.Any] or typing.get_origin(hint) is numpy.ndarray:
        return False
    return hint is typing.Any or any(map(is_or_holds_any, typing.get_args(hint)))


def our_classes_in(hint):
    classes = {hint} if inspect.isclass(hint) and is_ours(hint) else set()
    return classes.union(*map(our_classes_in, typing.get_args(hint)))


def examples(name):
    """A docstring's examples. As under doctest itself, they see the names of their module."""
    value = EVERYTHING[name]
    names = vars(inspect.getmodule(value))
    return doctest.DocTestParser().get_doctest(docstring(value), names, name, None, None)


def test_the_search_finds_each_kind_of_public_thing():
    assert CALLS.keys() >= {*MAIN_CALLS, "opperf_ml.Predictor.bind", "pyfunc.BundleModel.predict"}
    assert PROPERTIES.keys() >= {"opperf_ml.StepModel.dtype", "workflows.Evaluated.mape_pct"}
    assert RESULTS.keys() >= {"opperf_ml.Estimate", "workflows.Explanation", "tiling.PpTiling"}


@pytest.mark.parametrize("name", EVERYTHING)
def test_a_docstring_opens_with_a_sentence(name):
    summary, *_ = docstring(EVERYTHING[name]).strip().split("\n\n")
    assert summary.endswith(".")


@pytest.mark.parametrize("name", CALLS)
def test_a_call_documents_its_parameters_and_no_others(name):
    call = CALLS[name]
    assert entries(call, "Args") == {parameter.name for parameter in parameters(call)}


@pytest.mark.parametrize("name", [name for name in CALLS if name in RETURNING])
def test_a_call_documents_what_it_returns(name):
    returns_something = annotations(CALLS[name])["return"] is not type(None)
    assert bool(section(CALLS[name], "Returns").strip()) == returns_something


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_documents_its_fields_and_no_others(name):
    cls = RESULTS[name]
    bases = [base for base in cls.__mro__ if base in RESULTS.values()]
    documented = set().union(*(entries(base, "Attributes") for base in bases))
    assert fields(cls).keys() <= documented
    assert {entry for entry in documented if not hasattr(cls, entry)} <= fields(cls).keys()


@pytest.mark.parametrize("name", RETURNING)
def test_nothing_returns_any(name):
    assert not is_or_holds_any(annotations(RETURNING[name])["return"])


@pytest.mark.parametrize("name", RETURNING | RESULTS)
def test_every_type_in_a_result_can_be_imported(name):
    if name in RESULTS:
        hints = fields(RESULTS[name]).values()
    else:
        hints = [annotations(RETURNING[name])["return"]]
    for hint in hints:
        assert our_classes_in(hint) <= set(CLASSES.values())


@pytest.mark.parametrize("name", MAIN_CALLS)
def test_a_main_call_has_an_example(name):
    assert ">>>" in section(CALLS[name], "Example")


@pytest.mark.filterwarnings("ignore::opperf_ml.UnmeasuredWarning")
@pytest.mark.parametrize("name", [name for name in EVERYTHING if examples(name).examples])
def test_an_example_runs(name, tmp_path, monkeypatch, untracked):
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
    outcome = runner.run(examples(name), out=report.append)
    assert not outcome.failed, "".join(report)


@pytest.fixture(scope="module")
def valid_arguments(tmp_path_factory):
    """A value for each parameter that a call with `**keywords` needs before it can check them."""
    home = tmp_path_factory.mktemp("home")
    config = EXAMPLES / "small-model"
    return {
        "self": Predictor(home=home),
        "step": StepModel(config, home=home),
        "config": config,
        "line": f"vllm serve {config}",
        "op": "gemm",
        "profile": EXAMPLES / "decode_kernel_details.csv",
        "results": [],
        "devices": 1,
        "input_tokens": 8,
        "output_tokens": 8,
    }


@pytest.mark.filterwarnings("ignore::opperf_ml.UnmeasuredWarning")
@pytest.mark.parametrize("name", CALLS)
def test_a_misspelt_keyword_is_a_type_error_that_names_it(name, valid_arguments):
    keywords = {"hardwear": "ascend-910b2"}
    for parameter in inspect.signature(CALLS[name]).parameters.values():
        if parameter.name in valid_arguments:
            keywords[parameter.name] = valid_arguments[parameter.name]
    # Python itself reports an unknown keyword before a missing argument.
    with pytest.raises(TypeError, match="hardwear") as refusal:
        CALLS[name](**keywords)
    takes_hardware = "hardware" in inspect.signature(CALLS[name]).parameters
    if takes_hardware and "did you mean" in str(refusal.value):
        assert "`hardware=`" in str(refusal.value)

import csv

import pytest

from opperf_ml.hardware import find_profile
from opperf_ml.importers import read_measurements

TENSOR_TITLES = [
    "Input Shapes",
    "Input Data Types",
    "Input Formats",
    "Output Shapes",
    "Output Data Types",
    "Output Formats",
]


@pytest.fixture
def chip():
    return find_profile("ascend-910b2")


@pytest.fixture
def write(tmp_path):
    """Write text, or rows of cells, to a file."""

    def write(content, name="table.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8", newline="") as file:
            if isinstance(content, str):
                file.write(content)
            else:
                csv.writer(file).writerows(content)
        return path

    return write


@pytest.fixture
def read(write, chip):
    """Write a file as `write` does, and return what importing it finds."""

    def read(content, name="table.csv", op=None):
        return read_measurements([write(content, name)], chip, op)

    return read


@pytest.fixture
def tensor_titles():
    return TENSOR_TITLES


@pytest.fixture
def tensor_cells():
    """The six cells of a call. Types and formats that are left out are bf16 and ND."""

    def for_each_tensor(shapes, word):
        return ";".join(word for _ in shapes.split(";"))

    def cells(inputs, outputs, types=None, formats=None, output_types=None, output_formats=None):
        return [
            f'"{inputs}"',
            types or for_each_tensor(inputs, "DT_BF16"),
            formats or for_each_tensor(inputs, "ND"),
            f'"{outputs}"',
            output_types or for_each_tensor(outputs, "DT_BF16"),
            output_formats or for_each_tensor(outputs, "ND"),
        ]

    return cells

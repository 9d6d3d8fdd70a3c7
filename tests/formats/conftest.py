import csv

import pytest

from opperf_ml.hardware import find_profile
from opperf_ml.importers import read_measurements

TENSOR_TITLES = [
    f"{side} {what}" for side in ("Input", "Output") for what in ("Shapes", "Data Types", "Formats")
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
            file.write(content) if isinstance(content, str) else csv.writer(file).writerows(content)
        return path

    return write


@pytest.fixture
def read(write, chip):
    return lambda content, name="table.csv", op=None: read_measurements(
        [write(content, name)], chip, op
    )


@pytest.fixture
def tensor_titles():
    return TENSOR_TITLES


@pytest.fixture
def tensor_cells():
    """The six cells of a call. Types and formats that are left out are bf16 and ND."""

    def cells(inputs, outputs, types=None, formats=None, output_types=None, output_formats=None):
        def filled(given, shapes, default):
            return given or ";".join([default] * (shapes.count(";") + 1))

        return [
            *(f'"{inputs}"', filled(types, inputs, "DT_BF16"), filled(formats, inputs, "ND")),
            *(
                f'"{outputs}"',
                filled(output_types, outputs, "DT_BF16"),
                filled(output_formats, outputs, "ND"),
            ),
        ]

    return cells

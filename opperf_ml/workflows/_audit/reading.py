"""Reading a profile for an audit, and saying what is doubtful about it."""

import logging
from pathlib import Path

from opperf_ml.core.home import Home
from opperf_ml.data.tables.sheet import Table, is_frame
from opperf_ml.hardware import Hardware, known_profiles
from opperf_ml.importers import Reading
from opperf_ml.importers.cann.bounds import GivenSizes
from opperf_ml.importers.detect import as_tables
from opperf_ml.importers.profile_calls import ProfileCalls, read_profile_calls

log = logging.getLogger(__name__)

# A profile's folder holds the same calls in several forms. The first of these that it has is read.
_PROFILE_FILES = ("kernel_details.csv", "op_summary_*.csv", "*profiler*.db", "msprof*.db")


def read_profile(profile: Table, chip: Hardware, home: Home, given: GivenSizes) -> ProfileCalls:
    """Read a profile's calls, and log what had to be assumed and what could not be read."""
    tables = []
    for table in as_tables(profile):
        tables += _without_copies(table)
    found = read_profile_calls(tables, chip, given)
    reading = found.reading
    _warn_of_other_chip(reading, chip, home)
    assumptions = [*reading.assumed, *(calls.assumed for calls in found.calls.values())]
    for assumption in filter(None, dict.fromkeys(assumptions)):
        log.info("note: %s", assumption)
    if reading.unusable:
        log.warning(
            "warning: %d rows could not be judged, such as %s",
            reading.unusable,
            reading.unusable_examples[0],
        )
    return found


def _without_copies(table: Table) -> list[Table]:
    """For a profile's folder, return the files of one form, so that no call counts twice."""
    if not is_frame(table):
        for pattern in _PROFILE_FILES:
            if paths := sorted(Path(table).rglob(pattern)):
                return paths
    return [table]


def _warn_of_other_chip(reading: Reading, chip: Hardware, home: Home) -> None:
    """Large matrix products fill the chip, so the cores that they ran on hint at which it was."""
    if not reading.product_us_by_cores:
        return
    ((cores, _),) = reading.product_us_by_cores.most_common(1)
    if not cores.isdecimal() or int(cores) == chip.cores:
        return
    fitting_chips = [
        profile.name
        for profile in known_profiles(home).values()
        if profile.vendor == "ascend" and str(profile.cores) == cores
    ]
    if fitting_chips or int(cores) > chip.cores:
        hint = f" These have {cores}: {', '.join(fitting_chips)}" if fitting_chips else ""
        log.warning(
            "warning: the profile's products run on %s cores, and %s has %d."
            " Is `hardware=` right?%s",
            cores,
            chip.name,
            chip.cores,
            hint,
        )

"""One function for each change of the bundle's manifest. A released one is never edited."""

import numpy as np

from opperf_ml.core.migrations import Document, Migration


def _from_format_1(manifest: Document) -> Document:
    """Give each regime and layer what format 2 added.

    Format 1 names the terms and features once for the whole file. It knows of one timing, and does
    not record the shapes of a model's base. The last column of its measured range is a feature's.
    """
    formulas = {"terms": manifest.pop("terms"), "features": manifest.pop("features")}
    for regime in manifest["regimes"].values():
        regime["inherited"] = None if regime["card"].get("adapted_from") else np.zeros(0, np.uint32)
        regime |= {
            "timing": None,
            "most_fixed_us": 0.0,
            "bandwidth_share": 1.0,
            "has_chunks": False,
            "alternatives": [],
        }
        regime["measured_range"], feature_range = np.split(regime["measured_range"], [-1], axis=1)
        ranged = ["context_over_query"] if manifest["op"] == "attention" else []
        regime["feature_range"] = dict.fromkeys(ranged, feature_range.ravel().tolist())
        regime["calibration"]["least_distance"] = 0.0
        for layer in regime["layers"]:
            layer["formulas"] = formulas
            layer["trend"]["envelope_slope"] = layer["trend"].pop("swell")
    return {**manifest, "added_fields": []}


MIGRATIONS: tuple[Migration, ...] = (_from_format_1,)

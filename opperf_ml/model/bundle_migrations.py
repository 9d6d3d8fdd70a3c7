"""One function for each change of the bundle's manifest. A released one is never edited."""

import numpy as np

from opperf_ml.core.migrations import Document, Migration


def _from_format_1(manifest: Document) -> Document:
    """Format 1 names the terms and features once for the whole file, and keeps none of a base's shapes."""
    formulas = {"terms": manifest.pop("terms"), "features": manifest.pop("features")}
    for regime in manifest["regimes"].values():
        regime["inherited"] = None if regime["card"].get("adapted_from") else np.zeros(0, np.uint32)
        for layer in regime["layers"]:
            layer["formulas"] = formulas
            layer["trend"]["envelope_slope"] = layer["trend"].pop("swell")
    return {**manifest, "added_fields": []}


MIGRATIONS: tuple[Migration, ...] = (_from_format_1,)

"""The compiled path from a shape to an answer.

Loading goes `catalogue` (which files) -> `donors` (which model answers for each regime) -> `pack`
(the models laid out as `records`). A `LoadedFamily` holds the result, and is the plain Python face
of the compiled code: `entry_points`, `kernel`, `uncertainty` and `chunked_prefill`.

Compiled code takes a shape as *codes*: one double for each of the family's fields, which is a size
itself, or the index of an option.
"""

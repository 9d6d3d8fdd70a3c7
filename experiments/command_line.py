"""The argument parser that the scripts share."""

import argparse


def parser_for(docstring: str | None) -> argparse.ArgumentParser:
    """Make a parser whose `--help` shows a script's docstring as it is laid out."""
    return argparse.ArgumentParser(
        description=docstring, formatter_class=argparse.RawDescriptionHelpFormatter
    )

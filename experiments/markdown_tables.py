"""Lines of Markdown tables, so that a script's output can be pasted into the docs."""


def table_row(*cells: object) -> str:
    return "| " + " | ".join(str(cell) for cell in cells) + " |"


def table_head(*titles: str) -> str:
    return table_row(*titles) + "\n" + "|---" * len(titles) + "|"

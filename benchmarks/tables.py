"""Results as Markdown tables."""


def print_table(head, rows):
    print(_join(head, ["---"] * len(head), *rows), end="\n\n", flush=True)


def figures(head, rows):
    """A table whose columns after the first are aligned to the right."""
    return _join(head, ["---", *["---:"] * (len(head) - 1)], *rows)


def _join(*lines):
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in lines)

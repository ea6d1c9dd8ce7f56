"""Finds the column from which a row adds nothing, where that depends on data. Its threads may stop there."""

from minifuser.lowering.body import Body, Scalar


def row_limit(body: Body) -> Scalar | None:
    """The value `n` of a row, if all that its columns do is `sum(where(column < n, term, 0))`."""
    has_one_lap = len(body.totals) == len(body.having("reduce", "scan")) and max(body.depths.values()) == 1
    if not has_one_lap or len(body.columns) != 1 or body.folded or not all(map(body.per_row, body.stores)):
        return None
    limits = {_limit_of(body, total) for total in body.totals}
    return limits.pop() if len(limits) == 1 else None


def _limit_of(body: Body, total: Scalar) -> Scalar | None:
    term = total.operands[0]
    if total.detail != "Sum" or term.op != "where":
        return None
    condition, _, otherwise = term.operands
    if condition.op != "lt" or (otherwise.op, otherwise.detail) != ("constant", 0):
        return None
    column, limit = condition.operands
    is_int = not limit.dtype.is_floating_point and limit.dtype.itemsize >= 4
    column = column.operands[0] if column.op == "convert" else column
    is_column = column.op == "index" and column.index == body.columns[0].expr
    return limit if is_int and is_column and body.per_row(limit) else None

"""Recording of the source of a model's response, so that it can be computed for new rows."""

from dataclasses import replace

import polars as pl

from polars_bag.data.column_access import AnyFrame, PerRowInput, has_column
from polars_bag.data.expressions import freeze_expression
from polars_bag.data.roles import find_source_column, get_value_name
from polars_bag.tasks.response import Response, describe_derived_response


def with_response_source(
    response: Response, source: PerRowInput, table: AnyFrame, max_rows: int | None = None
) -> Response:
    """Return `response` with the expression that evaluates `source` on new rows as on `table`."""
    if find_source_column(table, source) is not None:
        return response
    name = get_value_name(source)
    is_ambiguous = name is not None and has_column(table, name)
    if not isinstance(source, pl.Expr) or not source.meta.root_names():
        description = describe_derived_response(str(name)) if is_ambiguous else None
        return replace(response, description=description)
    is_unnamed = name == "literal"  # polars' name for an expression that starts with a constant
    return replace(
        response,
        expression=freeze_expression(source, table, max_rows),
        description=str(source.meta.undo_aliases()) if is_ambiguous or is_unnamed else None,
    )

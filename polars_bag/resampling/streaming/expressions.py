"""Decomposition of a statistic into aggregates of per-row values, and a formula of those.

It works on the JSON form of an expression. Only listed operations are accepted, so an unknown one
makes the call collect its rows, and the decision is the same in every polars version.
"""

import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import polars as pl
import polars.selectors as cs

Node = Any  # a JSON value

_ELEMENTWISE_FUNCTIONS = frozenset(
    [
        "Abs",
        "Atan2",
        "Ceil",
        "Clip",
        "Coalesce",
        "Exp",
        "FillNull",
        "Floor",
        "Log",
        "Log1p",
        "MaxHorizontal",
        "MeanHorizontal",
        "MinHorizontal",
        "Negate",
        "Pow",
        "Round",
        "RoundSF",
        "Sign",
        "SumHorizontal",
        "ToPhysical",
        "Trigonometry",
    ]
)
_ELEMENTWISE_METHODS = {
    "Boolean": "AllHorizontal AnyHorizontal IsBetween IsClose IsFinite IsIn IsInfinite IsNan "
    "IsNotNan IsNotNull IsNull Not",
    "StringExpr": "Contains EndsWith LenBytes LenChars Lowercase Slice StartsWith Uppercase",
    "TemporalExpr": "Date Day Hour Minute Month OrdinalDay Quarter Second TotalDays TotalHours "
    "TotalMilliseconds TotalMinutes TotalSeconds Week WeekDay Year",
    "StructExpr": "FieldByName",
    "ListExpr": "Contains Length",
}
_OPERAND_FIELDS = {
    "BinaryExpr": ("left", "right"),
    "Cast": ("expr",),
    "Ternary": ("predicate", "truthy", "falsy"),
}
_SMOOTH_OPERATORS = ("Plus", "Minus", "Multiply", "TrueDivide")
_SMOOTH_FUNCTIONS = ("Exp", "Log", "Log1p", "MeanHorizontal", "Negate", "Pow", "SumHorizontal")
_COUNTING_KINDS = ("len", "count", "null_count", "cluster_count")
_QUANTILE_METHODS = ("nearest", "lower", "higher", "midpoint", "linear", "equiprobable")


class _UnsupportedError(Exception):
    pass


class Aggregate(NamedTuple):
    kind: str  # the name of the polars method, or "cluster_count"
    inputs: list[pl.Expr]  # elementwise
    predicates: list[pl.Expr]  # of `filter`
    parameter: Any = None  # `ddof`, or a quantile's probability and interpolation


@dataclass(frozen=True)
class Decomposition:
    expressions: list[pl.Expr]  # the statistics, with selectors expanded
    aggregates: list[Aggregate]
    formulas: list[pl.Expr]  # the statistics, of columns named by the indices of `aggregates`
    is_scale_invariant: bool  # whether duplicating every row leaves the statistics unchanged

    def find_plain_mean(self, statistic_index: int) -> int | None:
        """Return the index in `aggregates` of the statistic, if it is an unfiltered mean."""
        formula = self.formulas[statistic_index]
        if not formula.meta.is_column():
            return None
        index = int(formula.meta.output_name())
        aggregate = self.aggregates[index]
        return index if aggregate.kind == "mean" and not aggregate.predicates else None

    def is_smooth(self, statistic_index: int) -> bool:
        """Return whether the statistic is a differentiable function of sums."""
        formula = self.formulas[statistic_index]
        kinds = {self.aggregates[int(name)].kind for name in formula.meta.root_names()}
        return "quantile" not in kinds and _is_smooth_formula(_to_node(formula))


def decompose_statistics(
    expressions: Sequence[pl.Expr], schema: pl.Schema, by: Sequence[str], cluster: str | None
) -> Decomposition | None:
    """Return the decomposition of `expressions`, or None if any of them requires the rows."""
    decomposer = _Decomposer(schema, cluster)
    try:
        nodes = [
            node
            for expression in expressions
            for node in _expand_selector(_to_node(expression.meta.undo_aliases()), schema, by)
        ]
        results = [decomposer.replace_aggregates(node) for node in nodes]
        formulas = [_to_expression(formula) for formula, _ in results]
        aggregate_schema = {str(i): pl.Float64 for i in range(len(decomposer.aggregates))}
        for formula in formulas:  # an integer operation may not accept the Float64 aggregates
            if not formula.meta.root_names():
                return None
            pl.DataFrame(schema=aggregate_schema).select(formula)
        return Decomposition(
            [_to_expression(node) for node in nodes],
            decomposer.aggregates,
            formulas,
            all(degree == 0 for _, degree in results),
        )
    except (_UnsupportedError, pl.exceptions.PolarsError):
        return None


def _to_node(expression: pl.Expr) -> Node:
    if "python_udf" in str(expression):  # serialization would pickle the function
        raise _UnsupportedError
    node = json.loads(expression.meta.serialize(format="json"))
    _to_expression(node)  # raises for an infinite or NaN literal, which JSON stores as null
    return node


def _to_expression(node: Node) -> pl.Expr:
    return pl.Expr.deserialize(io.StringIO(json.dumps(node)), format="json")


def _split_tag(node: Node) -> tuple[str, Any]:
    """Return the variant name and the content of a serialized enum."""
    return (node, None) if isinstance(node, str) else next(iter(node.items()))


def _expand_selector(node: Node, schema: pl.Schema, by: Sequence[str]) -> list[Node]:
    """Return one node per column that the selector in `node` selects."""
    expression = _to_expression(node)
    if not expression.meta.has_multiple_outputs():
        return [node]
    selectors = list(_find_selectors(node))
    if not selectors or any(selector != selectors[0] for selector in selectors):
        raise _UnsupportedError
    selector = _to_expression(selectors[0])
    template, placeholder = json.dumps(node), json.dumps(selectors[0])
    # As in `group_by().agg()`, a selector skips the keys.
    selectable_schema = {name: dtype for name, dtype in schema.items() if name not in by}
    return [
        json.loads(template.replace(placeholder, json.dumps({"Column": name})))
        for name in cs.expand_selector(selectable_schema, selector, strict=False)
    ]


def _find_selectors(node: Node) -> Iterator[Node]:
    if isinstance(node, dict) and "Selector" in node:
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _find_selectors(child)


def _find_operands(node: Node) -> list[tuple[Any, Any]]:
    """Return the (container, key) of each operand of `node`, which must be elementwise."""
    tag, content = _split_tag(node)
    if tag == "Literal" and _split_tag(content)[0] in ("Dyn", "Scalar"):
        return []
    if tag == "Alias":
        return [(content, 0)]
    if tag in _OPERAND_FIELDS:
        return [(content, field) for field in _OPERAND_FIELDS[tag]]
    if tag == "Function":
        name, options = _split_tag(content["function"])
        if name in _ELEMENTWISE_FUNCTIONS or (
            name in _ELEMENTWISE_METHODS
            and _split_tag(options)[0] in _ELEMENTWISE_METHODS[name].split()
        ):
            return [(content["input"], i) for i in range(len(content["input"]))]
    raise _UnsupportedError


def _require_elementwise(node: Node) -> None:
    if _split_tag(node)[0] != "Column":
        for container, key in _find_operands(node):
            _require_elementwise(container[key])


def _is_smooth_formula(node: Node) -> bool:
    tag, content = _split_tag(node)
    if tag in ("Column", "Literal"):
        return True
    is_smooth_operation = (
        tag == "Alias"
        or (tag == "BinaryExpr" and content["op"] in _SMOOTH_OPERATORS)
        or (tag == "Function" and _split_tag(content["function"])[0] in _SMOOTH_FUNCTIONS)
    )
    return is_smooth_operation and all(
        _is_smooth_formula(container[key]) for container, key in _find_operands(node)
    )


def _split_filters(node: Node) -> tuple[Node, list[Node]]:
    """Return the values that `node` filters, and the predicates."""
    tag, content = _split_tag(node)
    if tag == "Filter":
        return content["input"], [content["by"]]
    if tag == "Function" and content["function"] == "DropNulls":
        values, predicates = _split_filters(content["input"][0])
        return values, [*predicates, _to_node(_to_expression(values).is_not_null())]
    return node, []


def _match_aggregate(node: Node) -> tuple[str, list[Node], Any] | None:
    """Return the kind, inputs and parameter of `node`, or None if it is no supported aggregate."""
    match node:
        case "Len":
            return "len", [], None
        case {"Agg": {"Count": {"input": values, "include_nulls": includes_nulls}}}:
            return "len" if includes_nulls else "count", [values], None
        case {"Agg": {"Sum": values}}:
            return "sum", [values], None
        case {"Agg": {"Mean": values}}:
            return "mean", [values], None
        case {"Agg": {"NUnique": values}}:
            return "cluster_count", [values], None
        case {"Agg": {"Var": [values, ddof]}}:
            return "var", [values], ddof
        case {"Agg": {"Std": [values, ddof]}}:
            return "std", [values], ddof
        case {"Agg": {"Median": values}}:
            return "quantile", [values], (0.5, "linear")
        case {"Function": {"input": inputs, "function": function}}:
            match function:
                case "NullCount":
                    return "null_count", inputs, None
                case {"Correlation": {"method": "Pearson"}}:
                    return "corr", inputs, None
                case {"Correlation": {"method": {"Covariance": ddof}}}:
                    return "cov", inputs, ddof
                case {"Quantile": {"method": method}} if "Literal" in inputs[1]:
                    probability = pl.select(_to_expression(inputs[1])).to_series().to_list()
                    if (
                        [type(value) for value in probability] in ([float], [int])
                        and 0 <= probability[0] <= 1
                        and method.lower() in _QUANTILE_METHODS
                    ):
                        return "quantile", inputs[:1], (probability[0], method.lower())
    return None


class _Decomposer:
    def __init__(self, schema: pl.Schema, cluster: str | None) -> None:
        self.aggregates: list[Aggregate] = []
        self._aggregate_nodes: list[Node] = []
        self._empty_frame = pl.LazyFrame(schema=schema)
        self._cluster = cluster

    def replace_aggregates(self, node: Node) -> tuple[Node, int | None]:
        """Return `node` with a column for each aggregate, and its degree.

        Duplicating every row multiplies the value by 2 ** degree. None means no such degree.
        """
        if (aggregate_parts := _match_aggregate(node)) is not None:
            if node not in self._aggregate_nodes:
                self.aggregates.append(self._build_aggregate(*aggregate_parts))
                self._aggregate_nodes.append(node)
            degree = int(aggregate_parts[0] in ("sum", *_COUNTING_KINDS))
            return {"Column": str(self._aggregate_nodes.index(node))}, degree
        node = json.loads(json.dumps(node))
        degrees = []
        for container, key in _find_operands(node):
            container[key], operand_degree = self.replace_aggregates(container[key])
            degrees.append(operand_degree)
        match node, degrees:
            case {"BinaryExpr": {"op": "TrueDivide"}}, [int(left), int(right)]:
                return node, left - right
            case {"BinaryExpr": {"op": "Multiply"}}, [int(left), int(right)]:
                return node, left + right
            case {"BinaryExpr": {"op": "Plus" | "Minus"}}, [left, right] if left == right:
                return node, left
        return node, 0 if all(degree == 0 for degree in degrees) else None

    def _build_aggregate(self, kind: str, inputs: list[Node], parameter: Any) -> Aggregate:
        if kind == "cluster_count" and inputs != [{"Column": self._cluster}]:
            raise _UnsupportedError
        filtered_inputs = [_split_filters(node) for node in inputs]
        predicates = filtered_inputs[0][1] if inputs else []
        if any(input_predicates != predicates for _, input_predicates in filtered_inputs):
            raise _UnsupportedError
        expressions = []
        for node in [*(values for values, _ in filtered_inputs), *predicates]:
            _require_elementwise(node)
            expressions.append(_to_expression(node))
            if not expressions[-1].meta.root_names():  # a literal has one row, not one per row
                raise _UnsupportedError
        for expression in () if kind in _COUNTING_KINDS else expressions:
            dtype = self._empty_frame.select(expression).collect_schema().dtypes()[0]
            if not (dtype.is_numeric() or dtype == pl.Boolean):
                raise _UnsupportedError
        return Aggregate(kind, expressions[: len(inputs)], expressions[len(inputs) :], parameter)

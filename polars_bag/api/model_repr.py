"""The text and HTML representations of a `Forest`."""

from html import escape

import numpy as np

from polars_bag.forest.state import ModelState
from polars_bag.runtime.checks import format_list
from polars_bag.tasks.response import Response


def format_repr(model_state: ModelState) -> str:
    response = model_state.response
    n_rounds = model_state.n_rounds
    labeled_counts = [
        (model_state.n_trees, *(("member", "members") if n_rounds else ("tree", "trees"))),
        (n_rounds, "boosting round", "boosting rounds"),
        (len(model_state.feature_names), "feature", "features"),
        (response.n_classes, "class", "classes"),
        (model_state.keys.height, "group", "groups"),
    ]
    count_summary = ", ".join(
        f"{n} {singular if n == 1 else plural}" for n, singular, plural in labeled_counts if n
    )
    response_suffix = "" if response.name is None else f" of {response.display_name!r}"
    return f"Forest({response.task.name}{response_suffix}, {count_summary})"


def format_html_table(model_state: ModelState) -> str:
    mean_node_count = (
        np.mean([len(forest.trees.nodes) for forest in model_state.forests]) / model_state.n_trees
    )
    group_keys = [key if len(key) > 1 else key[0] for key in model_state.keys.rows()]
    best_trial_scores = [
        f"{trial.metric} {trial.value:.4g}"
        for trial in model_state.trials
        if trial.chosen and trial.value is not None
    ]
    summary_fields = {
        "Task": model_state.response.task.name,
        "Response": model_state.response.display_name,
        **_get_role_column_names(model_state.response),
        "Threshold": _format_threshold(model_state),
        "Classes": format_list(model_state.response.class_labels, 8),
        "Features": format_list(model_state.feature_names, 8),
        "Groups": format_list(group_keys, 8),
        "Members"
        if model_state.n_rounds
        else "Trees": f"{model_state.n_trees}, of {mean_node_count:,.0f} nodes on average",
        "Boosting rounds": str(model_state.n_rounds or ""),
        "Seed": "" if model_state.seed is None else str(model_state.seed),
        "Best tuning trial": "".join(best_trial_scores[:1]),
    }
    cell_style = 'style="text-align: left"'
    html_rows = "".join(
        f"<tr><th {cell_style}>{name}</th><td {cell_style}>{escape(value)}</td></tr>"
        for name, value in summary_fields.items()
        if value
    )
    caption = f"<caption {cell_style}>polars_bag.Forest</caption>"
    # Disable MathJax, which would render text between two dollar signs as a formula.
    return f'<table class="tex2jax_ignore mathjax_ignore">{caption}{html_rows}</table>'


def _get_role_column_names(response: Response) -> dict[str, str | None]:
    """Return the names of the exposure, event or treatment column, by row label."""
    sources = {"exposure": response.exposure, response.task.indicator_argument: response.indicator}
    return {name.title(): source.column for name, source in sources.items() if name and source}


def _format_threshold(model_state: ModelState) -> str:
    decision_rule = model_state.forests[0].rule
    if not decision_rule.has_threshold:
        return ""
    positive_label = model_state.response.class_labels[decision_rule.positive_class]
    return f"{decision_rule.threshold:.4g} for {positive_label!r}"

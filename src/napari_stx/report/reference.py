"""The methods' reference, as Markdown, from their signatures and docstrings."""

from __future__ import annotations

import itertools

from napari_stx.methods.registry import REQUIRED, STAGES, Method, methods_of


def describe_method(method: Method) -> str:
    """One method: what it does, takes and cites."""
    parts = [f"### `{method.name}`", method.summary, method.doc.long_description or ""]
    takes = [name if required else f"{name} (optional)" for name, required in method.inputs.items()]
    parts.append(f"Takes: {', '.join(takes)}.")
    lines = []
    for name, parameter in method.parameters.items():
        default = "auto" if parameter.default is None else parameter.default
        default = "required" if default is REQUIRED else default
        lines.append(f"- `{name}` ({default}): {parameter.help}")
    parts += ["\n".join(lines), method.references and f"References: {method.references}"]
    return "\n\n".join(part.strip() for part in parts if part)


def reference_page() -> str:
    """Every method, by stage and question."""
    parts = ["# Methods"]
    for stage in STAGES[1:]:
        for question, group in itertools.groupby(methods_of(stage), lambda m: m.question):
            parts += [f"## {stage}: {question}", *map(describe_method, group)]
    return "\n\n".join(parts) + "\n"

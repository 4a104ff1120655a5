"""Running a chat template, which is somebody's program: in Jinja's sandbox, with a limit on its time."""

import json
import math
import re
import time
from datetime import datetime
from typing import Any

import jinja2.ext
import jinja2.sandbox
from jinja2 import nodes

from support import BadRow, UserError

TODAY = datetime(2025, 1, 1)  # fixed, so that a resume on another day sees the same data
WAY_OUT = "--chat_template takes another, or chatml"

_SECONDS_TO_RENDER = 5  # of processor time, for one chat. The longest real ones take well under one
_DEADLINE = "deadline!"  # a render's variable, by a name that no template can spell
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})")


class Namespace(jinja2.utils.Namespace):
    """Templates are untrusted. With underscore attributes of its own, one could pose as another object."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_"):
            return object.__getattribute__(self, name)
        return jinja2.utils.Namespace.__getattribute__(self, name)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["**"])  # 9 ** 9 ** 9 needs no loop to take for ever

    def call_binop(self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and right * left.bit_length() > 2**16:
            raise OverflowError("a power is too large")
        return left**right


@jinja2.pass_context
def _check_the_time(context: jinja2.runtime.Context, _: object) -> None:
    if time.thread_time() > context.get(_DEADLINE, math.inf):
        raise TimeoutError


def _with_time_checks(tree: nodes.Template) -> nodes.Template:
    """All that can repeat first looks at the clock."""
    for node in list(tree.find_all((nodes.For, nodes.Macro, nodes.Block))):
        check = nodes.ExprStmt(nodes.Filter(nodes.Const(None), "check_the_time", [], [], None, None))
        node.body.insert(0, check.set_lineno(node.lineno).set_environment(tree.environment))  # type: ignore
    return tree


def compile_template(source: str) -> jinja2.Template:
    """The environment that `transformers` gives a template."""

    def raise_exception(message: str) -> None:
        raise jinja2.TemplateError(message)

    def tojson(value: object, ensure_ascii: bool = False, **style: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **style)

    jinja = _Sandbox(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[jinja2.ext.loopcontrols],
    )
    jinja.filters["tojson"] = tojson
    jinja.filters["check_the_time"] = _check_the_time
    jinja.globals["raise_exception"] = raise_exception
    jinja.globals["strftime_now"] = TODAY.strftime
    jinja.globals["namespace"] = Namespace
    jinja.globals["dict"] = lambda *items, **named: dict(*items, **named)  # the class would expose its methods

    try:
        compiled = jinja.from_string(_with_time_checks(parse(source, jinja)))
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"The chat template is not valid Jinja: line {error.lineno}: {error}. {WAY_OUT}") from None
    compiled.globals = dict(compiled.globals)  # every render copies it, and a ChainMap is slow to copy
    return compiled


def parse(source: str, jinja: jinja2.Environment) -> nodes.Template:
    # {% generation %} only marks the replies, which are found without it. {% with %} is a block that does nothing.
    return jinja.parse(_GENERATION_TAG.sub(r"\1with", source))


def variables_in(tree: nodes.Template) -> set[str]:
    """The names that a template reads, its own among them."""
    return {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}


def run(template: jinja2.Template, variables: dict[str, Any]) -> str:
    try:
        return template.render(variables, **{_DEADLINE: time.thread_time() + _SECONDS_TO_RENDER})
    except TimeoutError:  # it is no bad row, since skipping each would take as long
        problem = f"The chat template has run for {_SECONDS_TO_RENDER} seconds on one chat, and may loop for ever"
        raise UserError(f"{problem}. {WAY_OUT}.") from None
    except Exception as error:  # a template is a program, and can fail in any way
        raise BadRow(f"the chat template refuses it ({error}); {WAY_OUT}") from None

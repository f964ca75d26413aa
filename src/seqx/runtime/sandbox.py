"""Jinja's sandbox, with the settings, tags and functions that transformers gives a chat template."""

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from importlib.metadata import version
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from seqx.errors import InputError

_OLDEST_SAFE_JINJA = (3, 1, 6)  # a template can break out of the sandbox of any before it


def compile_template(source: str) -> Callable[[Mapping[str, Any]], str]:
    """A function from the template's variables to its text."""
    if tuple(int(part) for part in version("jinja2").split(".")[:3] if part.isdecimal()) < _OLDEST_SAFE_JINJA:
        raise InputError("This jinja2 is too old to render a template safely. Run `pip install -U jinja2`.")
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals |= {"raise_exception": _refuse, "strftime_now": _now, "namespace": _Namespace, "dict": _DictMaker()}
    try:
        template = sandbox.from_string(source)
    except (TemplateError, RecursionError, SyntaxError) as error:
        raise InputError(f"The chat template is not valid Jinja: {error}") from error

    def render(variables: Mapping[str, Any]) -> str:
        try:
            return template.render(variables)
        except Exception as error:  # a template's expressions can raise anything
            raise InputError(f"The model's chat template fails on this conversation: {error}") from error

    return render


class _Generation(Extension):
    """This tag marks the replies for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Namespace(Namespace):
    """Python itself looks up some names that begin with an underscore, and would call what a template put there."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") and name not in ("_Namespace__attrs", "__class__"):
            raise AttributeError(name)
        return super().__getattribute__(name)


class _DictMaker:
    """The class `dict` would also offer its methods that change a dict."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *pairs: Any, **named: Any) -> dict[Any, Any]:
        return dict(*pairs, **named)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own escapes the characters of HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _now(format: str) -> str:
    return datetime.now().strftime(format)

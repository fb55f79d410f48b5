"""The job file's keys, as the settings' own definitions give them."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, get_args

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from fedbus_core.limits import ID_PATTERN
from fedbus_core.values import MODEL_NAME_PATTERN

KINDS = {
    "integer": ("a whole number", "whole numbers"),
    "number": ("a number", "numbers"),
    "string": ("text in quotes", "texts in quotes"),
    "boolean": ("true or false", "true or false"),
    "object": ("a table", "tables"),
}
PATTERNS = {
    f"^{ID_PATTERN}$": "up to 64 of A-Z, a-z, 0-9, _, . and -, with a letter or digit first",
    MODEL_NAME_PATTERN: "up to 32 of A-Z, a-z, 0-9, _ and -, with a letter or digit first",
}
BOUNDS = {
    "minimum": "at least",
    "exclusiveMinimum": "above",
    "maximum": "at most",
    "exclusiveMaximum": "below",
}


@dataclass(frozen=True)
class Key:
    """One key of the job file: where it stands, and which values it takes."""

    path: tuple[str, ...]  # the tables that it stands in, then its name
    field: FieldInfo

    @property
    def table(self) -> type[BaseModel] | None:
        """The settings under this key, if it is a table."""
        for kind in self.field.annotation, *get_args(self.field.annotation):
            if isinstance(kind, type) and issubclass(kind, BaseModel):
                return kind
        return None

    @property
    def takes(self) -> str:
        """The values that it takes, in words, such as `a number (above 0)`."""
        if self.table:
            return "a table"
        return _words(self._adapter().json_schema())

    def accepts(self, value: Any) -> bool:
        """Strict JSON takes a list for a tuple and 1 for 1.0, but not true or "1" for a number."""
        try:
            self._adapter().validate_json(json.dumps(value), strict=True)
        except ValidationError as error:
            return error.errors()[0]["type"] == "value_error"  # the key's own check says more
        return True

    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.field.rebuild_annotation())


def keys_of(settings: type[BaseModel], within: tuple[str, ...] = ()) -> Iterator[Key]:
    for name, field in settings.model_fields.items():
        yield (key := Key((*within, name), field))
        if key.table:
            yield from keys_of(key.table, key.path)


def _words(schema: Mapping[str, Any], *, plural: bool = False) -> str:
    if "anyOf" in schema:
        choices = [choice for choice in schema["anyOf"] if choice.get("type") != "null"]
        bounds = {name: schema[name] for name in BOUNDS if name in schema}
        return " or ".join(_words(choice | bounds, plural=plural) for choice in choices)
    if "enum" in schema or "const" in schema:
        return " or ".join(map(json.dumps, schema.get("enum") or [schema["const"]]))
    if schema.get("type") == "array":
        least = f"{schema['minItems']} or more " if schema.get("minItems", 0) > 1 else ""
        return f"a list of {least}{_words(schema.get('items', {}), plural=True)}"
    limits = [f"{words} {_bound(schema[name])}" for name, words in BOUNDS.items() if name in schema]
    if pattern := PATTERNS.get(schema.get("pattern", "")):
        limits.append(pattern)
    if "maxLength" in schema:
        limits.append(f"at most {schema['maxLength']} characters")
    kind = KINDS.get(schema.get("type", ""), ("any value", "values"))[plural]
    return f"{kind} ({', '.join(limits)})" if limits else kind


def _bound(number: float) -> str:
    huge = isinstance(number, int) and number > 2**20 and number.bit_count() == 1
    return f"2^{int(number).bit_length() - 1}" if huge else str(number)

"""Print docs/settings.md from the settings' own definitions: `python docs/make_settings.py > docs/settings.md`."""

import json

from pydantic import BaseModel

from foresay.config.settings import Settings


def table(section, prefix):
    yield from ("", "| setting | default | meaning |", "|---|---|---|")
    for name, field in section.model_fields.items():
        if field.description:
            default = "required" if field.is_required() else "unset" if field.default is None else None
            yield f"| `{prefix}{name}` | {default or f'`{json.dumps(field.default)}`'} | {field.description} |"


def lines():
    yield from (
        "# Settings",
        "",
        "Give them in a TOML file, or as `--set key=value`. `make_settings.py` writes this page.",
    )
    yield from table(Settings, "")
    for name, field in Settings.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from (
                "",
                f"## {name}",
                *(("", field.annotation.__doc__) if field.annotation.__doc__ else ()),
            )
            yield from table(field.annotation, f"{name}.")


if __name__ == "__main__":
    print("\n".join(lines()))

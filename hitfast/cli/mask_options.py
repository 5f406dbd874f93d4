"""Options of the commands that read masks."""

from typing import Annotated

from typer import Option

from hitfast.errors import InputError

Classes = Annotated[
    list[str] | None, Option(metavar="A B", help="The classes to use. Put DATA before it.", show_default="all")
]
MaskValues = Annotated[
    str | None, Option(metavar="V,V", help="The values that mark the object, for masks such as 1/2/3 trimaps.")
]


def refuse(cause: str, **options: object) -> None:
    """Raise if any of these options, which do not apply, was given."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise InputError(f"{'-' if len(name) == 1 else '--'}{name.replace('_', '-')} does not apply: {cause}")


def spread_classes(arguments: list[str]) -> list[str]:
    """`--classes A B` as `--classes A --classes B`: the parser has no option with a varying number of values."""
    spread: list[str] = []
    for argument in arguments:
        follows = spread[-2:-1] == ["--classes"] and not argument.startswith("-")
        spread += ["--classes", argument] if follows else [argument]
    return spread

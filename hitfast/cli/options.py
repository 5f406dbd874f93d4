"""Options that several commands take."""

from typing import Annotated

from typer import Option

Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N.", show_default="a GPU if there is one")]
Backbone = Annotated[
    str | None, Option(metavar="NAME|PATH|none", help="A timm ResNet: its Hugging Face name, or local weights.")
]
HeldOut = Annotated[
    float | None, Option(help="The share of images to hold out, if the data has no split.", show_default="0.1")
]

"""`doccc cache`."""

import typer

from doccc.report.text import quantity

app = typer.Typer(help="Manage the build cache.", no_args_is_help=True, rich_markup_mode=None)


@app.command()
def clear() -> None:
    """Remove every cached build."""
    from doccc.codegen.cache import Cache

    cache = Cache()
    print(f"removed {quantity(cache.clear(), 'B')} from {cache.folder}")

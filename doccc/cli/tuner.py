"""`doccc tuner`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from doccc.errors import InputError

app = typer.Typer(help="Share measured schedules between machines.", no_args_is_help=True)


@app.command()
def serve(
    host: Annotated[
        str, typer.Option(help="Any but a loopback address needs DOCCC_TUNER_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8471,
    store: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The tuning store, if not the local one.")
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler, whose workers build and measure.")
    ] = None,
) -> None:
    """Answer builds from a tuning store, and run their searches."""
    from doccc.executors import executor_for
    from doccc.tuner.client import TOKEN_VARIABLE
    from doccc.tuner.store import Store

    try:
        from doccc.tuner import server
    except ModuleNotFoundError as error:
        raise InputError(f"the server needs FastAPI: pip install 'doccc[tuner]' ({error})") from error
    with executor_for(cluster):  # a wrong address should show now, and not in the first job
        pass
    kept, token = Store(store), os.environ.get(TOKEN_VARIABLE, "").strip()
    server.serve(
        host, port, kept, cluster, token, lambda url: print(f"serving {kept.path} at {url}", flush=True)
    )

"""Where tasks run: on this machine, or on a Dask cluster. Either way each has a process of its own."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from doccc.errors import InputError
from doccc.executors.interface import Executor


@contextmanager
def executor_for(
    cluster: str | None, jobs: int | None = None, is_cancelled: Callable[[], bool] = lambda: False
) -> Iterator[Executor]:
    """Leaving the block ends the tasks that still run, and so does being cancelled."""
    if cluster is None:
        from doccc.executors.local import LocalPool

        with closing(LocalPool(jobs, is_cancelled)) as pool:
            yield pool
        return
    try:
        from doccc.executors.cluster import Cluster
    except ModuleNotFoundError as error:
        raise InputError(f"a cluster needs Dask: pip install 'doccc[cluster]' ({error})") from error
    with closing(Cluster(cluster, is_cancelled)) as workers:
        yield workers

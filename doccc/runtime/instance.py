"""What a model's functions share: the loaded library, its contexts on one device, and the model's state."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Self

from doccc.errors import DeviceError, InputError
from doccc.runtime import gpu
from doccc.runtime.arrays import HOST
from doccc.runtime.forks import Locking
from doccc.runtime.image import Image
from doccc.runtime.library import Library
from doccc.runtime.metadata import Metadata, SignatureRecord
from doccc.runtime.scratch import Scratch
from doccc.runtime.session import Contexts, Session, locate
from doccc.runtime.state import State


class Instance(Locking):
    """It takes hold of a device at its first call. `image` is None once it is closed."""

    def __init__(
        self, metadata: Metadata, threads: int | None, device: int | None, scratch: Scratch | None
    ) -> None:
        super().__init__()
        self.metadata, self.threads, self.device, self.scratch = metadata, threads, device, scratch
        self.image: Image | None = Image(metadata)
        self.contexts: Contexts | None = None
        self.sessions: dict[str, Session] = {}  # by function
        self.state: State | None = None
        # Mapping the file now keeps this model whole if the path is rebuilt before the first call. A library
        # for another kind of machine cannot be mapped, and `bind` raises that error again.
        self._library: Library | None = None
        with suppress(DeviceError):
            self._library = Library(metadata)

    def bind(self, inputs: Sequence[Any] = ()) -> Contexts:
        """Take hold of the device: the chosen one, or else the one that `inputs` are on."""
        with self._lock:
            self.require_open()
            if self.contexts is None:
                library = self._library or Library(self.metadata)
                self.contexts = Contexts(library, self.threads or 0, self._choose_device(inputs))
            return self.contexts

    def session(self, signature: SignatureRecord, inputs: Sequence[Any]) -> Session:
        with self._lock:
            if signature.function not in self.sessions:
                self.sessions[signature.function] = Session(self.bind(inputs), signature)
            return self.sessions[signature.function]

    def own_state(self) -> State:
        with self._lock:
            self.state = self.state or self.new_state()
            return self.state

    def new_state(self) -> State:
        if not self.metadata.signature.state:
            raise InputError("the model has no state")
        return self.bind().new_state()

    def require_open(self) -> Image:
        if (image := self.image) is None:
            raise InputError(f"the model {self.metadata.path} is closed")
        return image

    def close(self) -> None:
        with self._lock:
            self.sessions = {}
            self.contexts = self.state = self._library = self.image = self.scratch = None

    def __copy__(self) -> Self:
        """It shares the loaded library, but no workspace and no state, so either may be closed first."""
        twin = object.__new__(type(self))
        with self._lock:
            vars(twin).update(vars(self), contexts=None, sessions={})
            twin.state = self.state and self.state.copy()
        Locking.__init__(twin)
        return twin

    def _choose_device(self, inputs: Sequence[Any]) -> int:
        if self.metadata.signature.target == "cpu":
            return HOST
        if self.device is not None:
            return self.device
        _, device = locate(inputs)
        return gpu.current_device() if device == HOST else device

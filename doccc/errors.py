"""The errors that doccc raises."""


class Error(Exception):
    """The base of every error that doccc raises."""


class InputError(Error):
    """A model, an option or an argument is at fault."""


class CompileError(Error):
    """The build failed for a reason other than its input, such as a missing compiler."""


class DeviceError(Error):
    """The CPU or GPU cannot run a library, or failed while it ran one."""

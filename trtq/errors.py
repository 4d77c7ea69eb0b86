"""The errors that are not bugs. Each names the file, input or node, the problem and the remedy."""

import reprlib


class TrtqError(Exception):
    """Base of every error that trtq raises on purpose.

    One that another stage may catch and quote keeps its `remedy` apart from its `problem`.
    """

    exit_code = 70
    _separator = " "

    def __init__(self, problem: str = "", remedy: str = "") -> None:
        super().__init__(f"{problem}{self._separator}{remedy}" if remedy else problem)
        self.problem, self.remedy = problem, remedy


class CheckError(TrtqError):
    """A check or an accuracy target failed."""

    exit_code = 1


class InputError(TrtqError):
    """The model, the data or the usage is wrong."""

    exit_code = 2


class MachineError(TrtqError):
    """The machine lacks something: TensorRT, a GPU, pycuda, disk space."""

    exit_code = 3


class BuildError(TrtqError):
    """TensorRT failed or crashed."""

    exit_code = 4
    _separator = "\n"  # the problem ends in TensorRT's own words


def shown(value: object) -> str:
    """Short, for a message."""
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to write out thousands of digits
        return "a number that large"

"""The confusion matrix as the job's state holds it, which is read without numpy."""

from fedbus_core.values import Count, Value


class Confusion(Value):
    """A row for each true class, and a column for each predicted one."""

    classes: tuple[str, ...]
    matrix: tuple[tuple[Count, ...], ...]

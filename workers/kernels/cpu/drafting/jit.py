"""What the drafting kernels need of numba."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

# For a helper that allocates nothing. Counting the references to its arrays would take longer than
# its work.
borrowing = register_jitable(_nrt=False, error_model="numpy", forceinline=True)


@intrinsic
def pointer(_typing, address):  # type: ignore[no-untyped-def]
    """Converts an integer into the pointer that `numba.carray` takes. numba does not accept a plain
    list of arrays, so a batch passes the address of each."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], cgutils.voidptr_t)

    return types.voidptr(address), generate


@borrowing
def to_int(value: Any) -> int:
    """Converts any integer to int64. In numba, `int` alone leaves its type as it is."""
    return int(np.int64(value))

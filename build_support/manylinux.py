"""auditwheel, told not to expect of the system what the bundled libstdc++ supplies.

It ignores which library a symbol version comes from, so on its own it would grant a tag too strict
for the very machine that built the wheel.
"""

import sys
from collections.abc import Iterator
from typing import Any

from auditwheel import elfutils, main, wheel_abi

from build_support.bundle import LIBSTDCXX


def _system_symbols(elf: Any) -> Iterator[tuple[str, str]]:
    return (pair for pair in elfutils.elf_find_versioned_symbols(elf) if pair[0] != LIBSTDCXX)


if __name__ == "__main__":
    wheel_abi.elf_find_versioned_symbols = _system_symbols
    sys.exit(main.main())

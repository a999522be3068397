"""The licence metadata, as a plugin of scikit-build-core: it depends on what is being built."""

import os
from collections.abc import Mapping
from typing import Any

OWN = {"license": "Apache-2.0", "license-files": ["LICENSE", "NOTICE"]}

# NOTICE says which part has which. The metadata is written before oneDNN's route is known, so it
# names libstdc++ even for the routes that need none.
WITH_EXTENSION = {
    "license": (
        "Apache-2.0 AND BSD-3-Clause AND BSL-1.0 AND MIT"
        " AND (GPL-3.0-or-later WITH GCC-exception-3.1)"
    ),
    "license-files": [
        *OWN["license-files"],
        "build_support/licenses/*.txt",
        "build_support/licenses/*/*",
    ],
}


def _without_extension() -> bool:
    """As scikit-build-core reads the variable, for the override in pyproject.toml."""
    value = os.environ.get("JAX_MKL_NO_EXTENSION", "").lower()
    return (
        bool(int(value)) if value.isdigit() else value not in ("", "n", "no", "off", "false", "f")
    )


class Provider:
    """The hooks that scikit-build-core calls, under the names that it gives them."""

    bundles = True

    def build_state(self, build_state: str) -> None:
        self.bundles = build_state != "sdist" and not _without_extension()

    def dynamic_metadata(
        self, settings: Mapping[str, Any], project: Mapping[str, Any]
    ) -> dict[str, Any]:
        return dict(WITH_EXTENSION if self.bundles else OWN)

    def dynamic_wheel(self, settings: Mapping[str, Any]) -> dict[str, bool]:
        """Tell installers not to take a wheel's licence from the source distribution."""
        return dict.fromkeys(OWN, True)

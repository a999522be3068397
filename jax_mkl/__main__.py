"""``python -m jax_mkl`` prints what ``jax_mkl.info()`` gives."""

from jax_mkl import info


def main() -> None:
    for name, value in info().items():
        if isinstance(value, dict):
            value = ", ".join(f"{key} {count}" for key, count in value.items())
        print(f"{name:<18} {value}")


if __name__ == "__main__":
    main()

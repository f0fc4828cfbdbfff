"""The exception for invalid user input, and helpers that format error messages."""


class UsageError(ValueError):
    """Invalid input. The message gives the cause and the remedy; the commands print no traceback."""


def format_install_advice(*packages: str) -> str:
    return (
        f"mlt-mm needs {' and '.join(packages)}, which Python cannot find. In an environment without "
        "OpenMMLab packages, run `pip install 'mlt-mm[mm]'`. If you have an mm stack "
        "of your own, add only what is missing (docs/install.md lists the versions): the extra would "
        "overwrite a compiled mmcv."
    )


def format_count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"

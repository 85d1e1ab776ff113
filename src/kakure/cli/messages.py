"""Format an `InputError` with command-line options in place of Python parameters."""

import re
from collections.abc import Mapping

from kakure.core.errors import InputError

_REPLACEMENTS = frozendict({
    " (kk.Categorical)": "",
    "with np.radians": "to radians",
    " For many sequences, pass a list of arrays, or lengths=.": "",
    " fixed=,": "",
    "a prior or pseudocounts": "pseudocounts=",
    "only kk.baum_welch": "only Python's kk.baum_welch",
    ". Pass kk.HMM": ". In Python, pass kk.HMM",
    ". kk.": ". In Python, kk.",
})  # fmt: skip
# A parameter is followed by "=" or preceded by "set". Quoted text is a user's value: skip it.
_PARAMETER_REFERENCE = re.compile(r'"[^"]*"|(?<= )\w+=(?=[ .,\d])|(?<=[Ss]et )\w+(?= to )')


def format_error(error: InputError, options: Mapping[str, str]) -> str:
    """Return the message of `error`. `options` maps parameter names to option names."""

    def replace_argument(match: re.Match[str]) -> str:
        if (option := options.get(match[0].removesuffix("="))) is None:
            return match[0]
        return option + " " * match.string[match.end() :][:1].isdigit()

    message = " ".join(filter(None, [error.reason, error.hint]))
    for old, new in _REPLACEMENTS.items():
        message = message.replace(old, new)
    reason = _PARAMETER_REFERENCE.sub(replace_argument, message)
    argument = error.argument and options.get(error.argument, error.argument)
    return str(InputError(reason, argument=argument, location=error.location))

"""Read the trials that earlier releases stored, whose signatures were made by other rules."""

from functools import lru_cache

from msgspec import structs

from torchrepro.model.testid import is_case
from torchrepro.probe.trials import Scope, Trial
from torchrepro.results.check_output import last_error
from torchrepro.results.signature import signature_of
from torchrepro.results.wrappers import is_told


@lru_cache(maxsize=1000)
def as_signed_today(trial: Trial, expected: str | None, test: str, scope: Scope) -> Trial:
    """Give a stored failure the expected signature, if what it kept fits that."""
    if trial.result != "failed" or expected is None or expected == trial.signature:
        return trial
    fits = _check_fits(trial, expected) if scope == "command" else _test_fits(trial, expected, test)
    return structs.replace(trial, signature=expected) if fits else trial


def _check_fits(trial: Trial, expected: str) -> bool:
    if trial.signature == "failed":  # It did not keep how the check failed.
        return True
    return not trial.signature.startswith(("exit ", "SIG")) and last_error(trial.message, 1).signature == expected


def _test_fits(trial: Trial, expected: str, test: str) -> bool:
    if not is_told(trial.message):  # It kept only a wrapper.
        return True
    error = signature_of(trial.message)
    if is_case(test):
        return error == expected
    case, _, expected_error = expected.partition(": ")  # It may not say which case of the file failed.
    names_another = "::" in trial.signature.partition(": ")[0] and not trial.signature.startswith(f"{case}: ")
    return error == expected or (expected_error in (error, trial.signature) and not names_another)

"""The command line of a test file that is run with --use-pytest."""

import argparse
import os
import re


def parse(argv):
    reports = "test-reports/" + os.environ.get("TEST_REPORT_SOURCE_OVERRIDE", "python-pytest")
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--save-xml", nargs="?", const=reports, metavar="DIR")
    parser.add_argument("--pytest-single-test", metavar="FILE::CLASS::TEST")
    parser.add_argument("-k", dest="keywords", default="", metavar="EXPR")
    parser.add_argument("-x", dest="exit_first", action="store_true")
    parser.add_argument("-p", dest="plugins", action="append", default=[], metavar="MODULE")
    parser.add_argument("--reruns", type=int, default=0)
    parser.add_argument("--shard-id", type=int, default=1)
    parser.add_argument("--num-shards", type=int, default=1)
    parser.add_argument("--print-items", action="store_true")
    parser.add_argument("--stepcurrent", metavar="FILE", help="write each test's id here before it starts")
    parser.add_argument("--run-only", dest="run_single", metavar="ID", help="retry this test alone")
    parser.add_argument("--run-after", dest="stepcurrent_skip", metavar="ID", help="carry on after this test")
    return parser.parse_known_args(argv)[0]


def matches(expression, names):
    """Evaluate a -k expression, whose words are substrings of any name. Raise ValueError if it is malformed."""
    tokens = re.findall(r"[()]|[^\s()]+", expression)
    if not tokens:
        return True

    def accept(token):
        return tokens[:1] == [token] and bool(tokens.pop(0))

    def either():
        value = both()
        while accept("or"):
            value |= both()
        return value

    def both():
        value = term()
        while accept("and"):
            value &= term()
        return value

    def term():
        if accept("not"):
            return not term()
        if accept("("):
            value = either()
            if not accept(")"):
                raise ValueError("expected a closing parenthesis")
            return value
        if not tokens or tokens[0] in ("and", "or") or not re.fullmatch(r"[\w:+\-.\[\]\\/]+", tokens[0]):
            raise ValueError("expected a word")
        word = tokens.pop(0).lower()
        return any(word in name.lower() for name in names)

    value = either()
    if tokens:
        raise ValueError(f"unexpected {tokens[0]!r}")
    return value

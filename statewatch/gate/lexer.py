"""Finding where each statement of a SQL string ends, and stripping its literals.

A slip here cannot let a change through: the commit guard in PostgreSQL would refuse it.
"""

import re
from typing import NamedTuple

_WORD = rb"\w$\x80-\xff"
_SPECIAL = re.compile(
    rb"""['";]|--|/\*|(?<![%s])(?:[eE]'|\$(?:[A-Za-z_\x80-\xff][\w\x80-\xff]*)?\$)""" % _WORD
)
_PLAIN_STRING = re.compile(rb"[^']*+(?:''[^']*+)*+'")
# A string goes on after a line break, and keeps its backslash escapes.
_GOES_ON = rb"'(?:[ \t\f]|--[^\n\r]*+)*+[\n\r](?:\s|--[^\n\r]*+)*+'"
_ESCAPED_STRING = re.compile(rb"(?:[^'\\]++|\\.|''|%s)*+'" % _GOES_ON, re.DOTALL)
_QUOTED_NAME = re.compile(rb'[^"]*+(?:""[^"]*+)*+"')
_LINE = re.compile(rb"[^\n\r]*")
_COMMENT_MARK = re.compile(rb"/\*|\*/")
_NUMBER = re.compile(rb"(?<![%s])\.?\d[\w.]*(?:(?<=[eE])[-+]\d+)?" % _WORD)
_SPACE = re.compile(rb"\s\s+|[^\S ]")  # any but a single blank
_CREATE = re.compile(rb"\s*create\b", re.IGNORECASE)
_BLOCK_MARK = re.compile(rb'"[^"]*"|[()]|\b(?:begin\s+atomic|case|end)\b', re.IGNORECASE)

# In these client encodings the second byte of a character can look like a backslash.
_DOUBLE_BYTES = {
    **dict.fromkeys(["SJIS", "SHIFT_JIS_2004"], re.compile(rb"[\x81-\x9f\xe0-\xfc].", re.DOTALL)),
    **dict.fromkeys(
        ["BIG5", "GBK", "GB18030", "UHC", "JOHAB"], re.compile(rb"[\x81-\xfe].", re.DOTALL)
    ),
}


class Lexed(NamedTuple):
    start: int
    end: int  # past its semicolon
    skeleton: bytes  # without comments, and with `?` for each literal
    comments: bytes


def split(sql: bytes, *, standard_strings: bool = True, encoding: str = "UTF8") -> list[Lexed]:
    """The statements of `sql`, leaving out empty ones. Anything unterminated runs to the end."""
    if double := _DOUBLE_BYTES.get(encoding):
        sql = double.sub(b"\x80\x80", sql)
    found: list[Lexed] = []
    code: list[bytes] = []
    comments: list[bytes] = []
    start = position = depth = counted = 0
    while True:
        match = _SPECIAL.search(sql, position)
        code.append(sql[position : match.start() if match else None])
        if match and match[0] != b";":
            position, stand_in = _skip(sql, match, standard_strings)
            code.append(stand_in)
            if stand_in == b" ":
                comments.append(sql[match.start() : position])
            continue
        position = match.end() if match else len(sql)
        # The body of a rule or of a BEGIN ATOMIC function has semicolons of its own.
        if match and (depth or _CREATE.match(b"".join(code))):
            depth, counted = _depth_after(b"".join(code[counted:]), depth), len(code)
            if depth:
                code.append(b";")
                continue
        if skeleton := _skeleton(b"".join(code)):
            found.append(Lexed(start, position, skeleton, b"".join(comments)))
            start = position
        elif found and comments:  # sqlcommenter may put its tags after the semicolon
            found[-1] = found[-1]._replace(comments=b"".join([found[-1].comments, *comments]))
        if not match:
            return found
        code, comments, counted = [], [], 0


def _skeleton(code: bytes) -> bytes:
    """With single spaces and `?` for each number, except in quoted names."""
    parts = code.split(b'"')
    parts[::2] = [_SPACE.sub(b" ", _NUMBER.sub(b"?", part)) for part in parts[::2]]
    return b'"'.join(parts).strip()


def _skip(sql: bytes, opening: re.Match[bytes], standard_strings: bool) -> tuple[int, bytes]:
    """Where the quote or comment ends, and what stands for it in the skeleton."""
    mark, inside = opening[0], opening.end()
    if mark == b"--":
        return _end_of(_LINE, sql, inside), b" "
    if mark == b"/*":
        depth = 1
        for inner in _COMMENT_MARK.finditer(sql, inside):
            depth += 1 if inner[0] == b"/*" else -1
            if depth == 0:
                return inner.end(), b" "
        return len(sql), b"?"  # not blank, so that the server gets to complain
    if mark == b'"':
        end = _end_of(_QUOTED_NAME, sql, inside)
        return end, sql[opening.start() : end]
    if mark.startswith(b"$"):
        closing = sql.find(mark, inside)
        return len(sql) if closing < 0 else closing + len(mark), b"?"
    plain = mark == b"'" and standard_strings
    return _end_of(_PLAIN_STRING if plain else _ESCAPED_STRING, sql, inside), b"?"


def _end_of(pattern: re.Pattern[bytes], sql: bytes, position: int) -> int:
    match = pattern.match(sql, position)
    return match.end() if match else len(sql)


def _depth_after(code: bytes, depth: int) -> int:
    for mark in _BLOCK_MARK.findall(code):
        first = mark[:1].lower()
        if first in b"(b" or (first == b"c" and depth):
            depth += 1
        elif first in b")e" and depth:
            depth -= 1
    return depth

"""Rewrites ARFF lines from Weka's syntax into the part of it that liac-arff reads."""

import re
from dataclasses import dataclass, field

_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_TOKEN = re.compile(rf"{_QUOTED}|\S+")
_QUOTED_OR_COMMENT = re.compile(rf"({_QUOTED})|\s%.*")
_ATTRIBUTE = re.compile(
    r"""@attribute\s*
    (?P<name> (?P<quote>['"]) (?:\\.|[^\\])*? (?P=quote) | [^\s{'"][^\s{]* )
    (?: \s*\{(?P<values>.*)\}$ | \s+(?P<type>numeric|real|integer|string|date|relational)\b )""",
    re.IGNORECASE | re.VERBOSE,
)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
# Weka reads an integer as any number, whereas liac-arff would cut off its fraction.
_TYPES = {"real": "numeric", "integer": "numeric", "date": "string"}


@dataclass
class Rewriter:
    """Takes a file's lines in order, and keeps the names that it finds in the header."""

    relation: str = ""
    names: list[str] = field(default_factory=list)
    # The names with their backslashes, as some XML files and stored runs have them.
    aliases: dict[str, str] = field(default_factory=dict)

    def rewrite(self, line: str) -> str:
        line = line.strip()
        if line.startswith("%"):
            return ""
        if "%" in line:
            line = _QUOTED_OR_COMMENT.sub(r"\1", line).rstrip()
        if not line.startswith("@"):
            return line if line.startswith("{") else _with_commas(line)
        if line.lower().startswith("@relation"):
            self.relation = line[len("@relation") :]
            return "@relation table"
        if line.lower().startswith("@attribute"):
            return f"@attribute {self._attribute(line)}"
        return line

    def _attribute(self, line: str) -> str:
        """Returns the declaration under a plain name, which a repeated attribute shares."""
        match = _ATTRIBUTE.match(line)
        if not match:
            return "@"  # liac-arff reports it
        name = match["name"]
        if match["quote"]:
            name = re.sub(r"\\(.)", lambda char: _ESCAPES.get(char[1], char[1]), name[1:-1])
            self.aliases[match["name"].strip("'\"")] = self.aliases[match["name"][1:-1]] = name
        self.names.append(name)
        if match["type"]:
            kind = _TYPES.get(match["type"].lower(), match["type"])
        else:
            kind = f"{{{_with_commas(match['values'].strip())}}}"
        return f"_{name.encode().hex()} {kind}"


def _with_commas(values: str) -> str:
    """Weka also separates values by tabs or spaces."""
    return values if "," in values else ",".join(_TOKEN.findall(values))

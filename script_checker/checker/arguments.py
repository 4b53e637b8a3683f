"""Fill in the placeholders in the script's arguments."""

import re
from pathlib import Path

SHARE = re.compile(r"\{share:([^}]*)\}")
RESUMED = re.compile(r"\{resumed:(.*)\}", re.DOTALL)


def problem_with(arguments: list[str], processes: int) -> str | None:
    for word in arguments:
        for share in SHARE.finditer(word):
            if not share[1].isdecimal() or int(share[1]) == 0 or int(share[1]) % processes:
                return (
                    f"{share[0]} needs a number that {processes} processes divide, such as "
                    f"{{share:{24 * processes}}}"
                )
    return None


def filled_in(arguments: list[str], out: Path, processes: int, resumed: bool) -> list[str]:
    words = []
    for word in arguments:
        if only_after_kill := RESUMED.fullmatch(word):
            if not resumed:
                continue
            word = only_after_kill[1]
        word = SHARE.sub(lambda share: str(int(share[1]) // processes), word)
        word = word.replace("{processes}", str(processes))
        words.append(word.replace("{out}", str(out)))
    return words

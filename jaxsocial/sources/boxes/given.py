"""Reads boxes from a file of any of the formats, or a folder of them, and finds each input's."""

import re
from collections import defaultdict
from pathlib import Path, PurePosixPath

from jaxsocial.errors import UserError
from jaxsocial.extract.decode import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from jaxsocial.sources.boxes.coco import read_coco
from jaxsocial.sources.boxes.columns import find_columns, landmarks
from jaxsocial.sources.boxes.found import Boxes, joined
from jaxsocial.sources.boxes.mot import read_mot
from jaxsocial.sources.boxes.options import BoxOptions
from jaxsocial.sources.boxes.rows import gather, paths
from jaxsocial.sources.listing import children, folded
from jaxsocial.sources.table import read_table, read_text

__all__ = ["BoxOptions", "GivenBoxes", "read_boxes"]

_SUFFIXES = (".txt", ".csv", ".tsv", ".json")
_MOT_FILES = ("gt/gt.txt", "det/det.txt")
_LAST_NUMBER = re.compile(r"([0-9]{1,9})$")
_MOT_ROW = re.compile(r'(?:"?-?[0-9][-+0-9.eE]*"?[,;|\t ]+){2}')  # begins with a frame and an id
_SEVERAL_CELLS = re.compile(r"(?!#)(?:[^,;|\t]+[,;|\t]+){3}[^,;|\t]")


class GivenBoxes:
    """Boxes by the name of their input."""

    def __init__(
        self, path: Path, found: dict[str, Boxes], options: BoxOptions, is_nameless: bool = False
    ) -> None:
        self.path, self.names = path, list(found)
        self._found, self._options, self._is_nameless = found, options, is_nameless
        self._owners: dict[str, Path] = {}  # so that two inputs never get the same boxes
        self._by_stem = defaultdict(list)
        for name in found:
            self._by_stem[_stem(name)].append(name)

    def of(self, input: str | Path, only: bool = False) -> Boxes:
        """The boxes of a video, an image or a folder of frames. `only`: there is no other input."""
        path = Path(input).absolute()
        if (name := self._match(path)) is not None:
            return self._found[name]
        if only and self._is_nameless:
            return self._found[self.names[0]]
        frames, mend = {}, "Name it there by its path, or its file name."
        if path.is_dir():
            images = [own for own in children(path) if own.suffix.lower() in IMAGE_SUFFIXES]
            frames = {n: name for n, own in enumerate(images) if (name := self._match(own))}
        elif only and path.suffix.lower() not in IMAGE_SUFFIXES and (numbered := self._numbered()):
            mend = "If its images are this video's frames, add first_frame=0 or first_frame=1."
            first = self._options.first_frame
            if first is not None and min(numbered) >= first:
                frames = {number - first: name for number, name in numbered.items()}
        if not frames:
            listed = ", ".join(self.names[:3]) + ", ..." * (len(self.names) > 3)
            raise UserError(f"{self.path} has no boxes for {input}, only for: {listed}. {mend}")
        return joined({frame: self._found[name] for frame, name in frames.items()})

    def _match(self, path: Path) -> str | None:
        """The name with the input's stem that agrees with the most of its path."""
        if path.name == "img1" and path.is_dir():  # where a MOT sequence keeps its frames
            path = path.parent
        stem = _stem(path.name)
        # COCO's file names end in the image's id.
        number = _LAST_NUMBER.search(stem) if path.suffix.lower() in IMAGE_SUFFIXES else None
        by_id = [str(int(number[1]))] if number and str(int(number[1])) in self._found else []
        merits = {name: _agreement(name, path) for name in self._by_stem.get(stem, by_id)}
        # `train/1.jpg` is not `test/1.jpg`.
        merits = {name: own for name, own in merits.items() if own[0] or not _folders(name)}
        best = [name for name, merit in merits.items() if merit == max(merits.values())]
        if not best:
            return None
        owner = self._owners.setdefault(best[0], path)
        if len(best) > 1 or owner.resolve() != path.resolve():
            one, other = best[:2] if len(best) > 1 else (owner, path)
            raise UserError(
                f"{self.path} does not tell {one} from {other}. Name inputs there by their paths."
            )
        return best[0]

    def _numbered(self) -> dict[int, str]:
        """The names by the numbers that they end in, if each has its own."""
        ends = {name: _LAST_NUMBER.search(_stem(name)) for name in self.names}
        numbered = {int(end[1]): name for name, end in ends.items() if end}
        are_images = not any(self._found[name].frame.any() for name in self.names)
        return numbered if are_images and len(numbered) == len(ends) else {}


def read_boxes(path: Path, options: BoxOptions = BoxOptions()) -> GivenBoxes:  # noqa: B008
    """Of a table, COCO JSON or MOT text, or of a folder of such files named after their inputs."""
    path = Path(path).expanduser()
    found: dict[str, Boxes] = {}
    is_nameless = False
    for own_name, file in _files(path) if path.is_dir() else [(_name_of(path), path)]:
        read = _read_file(file, options)
        is_nameless = "" in read and not path.is_dir()
        if path.is_dir() and file.suffix.lower() == ".json" and all(map(str.isdecimal, read)):
            read = _as_frames(file, own_name, read, options)
        for name, boxes in read.items():
            if found.setdefault(name or own_name, boxes) is not boxes:
                raise UserError(f"{path} has boxes of '{name or own_name}' twice, as in {file}.")
    if not found:
        raise UserError(f"{path} holds no boxes. Give a table, COCO JSON or MOT text.")
    if any(len(own.frame) for own in found.values()):
        check_people(path, any(own.is_person.any() for own in found.values()))
    return GivenBoxes(path, found, options, is_nameless)


def check_people(path: Path, has_people: bool) -> None:
    if not has_people:
        raise UserError(
            f"No box of {path} is a person. Say which categories are people: person=NAME,NAME."
        )


def _as_frames(
    file: Path, name: str, read: dict[str, Boxes], options: BoxOptions
) -> dict[str, Boxes]:
    """A folder's result list is of the input that it is named after, and its ids are frames."""
    first = 0 if "0" in read else options.first_frame
    if first is None and read:
        raise UserError(f"{file}: Say which image_id is frame one: first_frame=0 or first_frame=1.")
    return {name: joined({int(n) - (first or 0): own for n, own in read.items()})} if read else {}


def _read_file(path: Path, options: BoxOptions) -> dict[str, Boxes]:
    """The name is empty where the file does not say whose boxes it holds."""
    if path.suffix.lower() == ".json":
        return read_coco(path, options)
    lines = [line.strip() for line in read_text(path).split("\n", 50)[:50]]
    # The first line that is no title or comment is a row of numbers, or else a header.
    rows = (line for line in lines if _MOT_ROW.match(line) or _SEVERAL_CELLS.match(line))
    if not any(lines) or _MOT_ROW.match(next(rows, "")):
        return {"": read_mot(path, options)}
    table = read_table(path, landmarks(options.columns), "columns.x1", columns=4)
    places = find_columns(table, options.columns, set())
    return {
        name: own.boxes
        for name, own in gather(table, places, paths(table, places), options).items()
    }


def _files(folder: Path) -> list[tuple[str, Path]]:
    """A folder's files of boxes, each with the name of its input. It may be a MOT sequence."""
    for name in _MOT_FILES:
        if (folder / name).is_file():
            return [(folder.absolute().name, folder / name)]
    files = []
    for path in children(folder):
        if path.is_dir():
            is_sequence = any((path / name).is_file() for name in _MOT_FILES)
            files += [(n if is_sequence else f"{path.name}/{n}", file) for n, file in _files(path)]
        elif path.suffix.lower() in _SUFFIXES:
            files.append((path.stem, path))
    return files


def _name_of(file: Path) -> str:
    is_mot = f"{file.absolute().parent.name}/{file.name}" in _MOT_FILES
    return file.absolute().parent.parent.name if is_mot else file.stem


def _stem(name: str) -> str:
    path = PurePosixPath(folded(name))
    return path.stem if path.suffix in (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES) else path.name


def _folders(name: str) -> list[str]:
    """From the innermost."""
    parts = PurePosixPath(folded(name)).parent.parts
    return [part for part in reversed(parts) if part not in ("/", "..")]


def _agreement(name: str, path: Path) -> tuple[int, bool]:
    """In how many folders, and then whether in the suffix."""
    same = [a == b for a, b in zip(_folders(name), _folders(path.as_posix()), strict=False)]
    return [*same, False].index(False), PurePosixPath(name).suffix.lower() == path.suffix.lower()

"""What can be said of a wrong query from the database, the question and a glossary. No gold query comes here."""

from __future__ import annotations

import contextlib
import difflib
import re
from collections.abc import Iterator, Mapping, Sequence

from erl.envs.sql.database import Database, Place, QueryFailed, Result, literal, quoted, written
from erl.system.text import cut_middle

_SHOWN = 3  # rows, or near names
_SHOWN_PLACES = 6
_LONGEST_VALUE = 4  # words of the question that are looked up as one value
_MOST_VALUES = 400  # in one search
_ALIKE = 0.9  # the share of a column's texts that another must hold
_COMPARISON = re.compile(r"""(\w+)["`\]]?\s*==?\s*(?:'((?:[^']|'')+)'|"([^"]+)"(?!\.))""")
_UNKNOWN = re.compile(r"no such (column|table): (?:.*\.)?(.+)")


def feedback(
    database: Database, glossary: Mapping[str, str], question: str, query: str, outcome: Result | QueryFailed
) -> str:
    """What happened, and then what might mend it, since a small model copies best from a message's end."""
    words = query.casefold()
    tables = [table for table in database.tables if _holds(words, table)]
    if isinstance(outcome, QueryFailed):
        lines = [f"The query failed: {_short(str(outcome)).rstrip('.')}.", *_names(database, tables, str(outcome))]
    else:
        lines = [_wrong(outcome)]
    lines += meanings({term: meaning for term, meaning in glossary.items() if _uses(question, term)})
    return "\n".join([*lines, *dict.fromkeys(_values(database, tables, question, query))])


def meanings(glossary: Mapping[str, str]) -> list[str]:
    return [f'"{term}": {meaning}' for term, meaning in glossary.items()]


def outline(database: Database, table: str) -> str:
    return f"{written(table)}({', '.join(map(written, database.tables[table]))})"


def _wrong(result: Result) -> str:
    if not result.reads_table:
        return "The query reads no table."
    if not result.rows:
        return "The query gave no rows, which is wrong."
    shown = "; ".join(_short(", ".join(map(repr, row)), 80) for row in result.rows[:_SHOWN])
    more = f"; and {len(result.rows) - _SHOWN:,} more" if len(result.rows) > _SHOWN else ""
    return f"The query's rows are wrong: {shown}{more}."


def _names(database: Database, tables: Sequence[str], error: str) -> Iterator[str]:
    """For a name that SQLite does not know: the nearest, and the columns of the query's own tables."""
    unknown = _UNKNOWN.fullmatch(error)
    if unknown is None:
        return
    kind, name = unknown.groups()
    if kind == "column" and (stand_in := _stand_in(database, tables, name)):
        yield f"Use {written(stand_in)} in place of {written(name)}."
        return
    if kind == "table":
        known = [(table, outline(database, table)) for table in database.tables]
    else:
        known = [(each, _dotted(table, each)) for table, columns in database.tables.items() for each in columns]
    near = difflib.get_close_matches(name.casefold(), {each.casefold() for each, _ in known}, n=1)
    if near:
        yield f"The nearest {kind} is {_listed([shown for each, shown in known if each.casefold() in near], 'or')}."
    if kind == "column":
        yield from (f"There is {outline(database, table)}." for table in tables[:_SHOWN])


def _stand_in(database: Database, tables: Sequence[str], column: str) -> str | None:
    """A column of the query's tables whose texts are those that other tables keep under this name."""
    owners = [table for table, columns in database.tables.items() if column.casefold() in map(str.casefold, columns)]
    if not owners or not set(owners).isdisjoint(tables):
        return None
    known = " UNION ALL ".join(f"SELECT {quoted(column)} FROM {quoted(table)}" for table in owners[:_SHOWN_PLACES])
    with contextlib.suppress(QueryFailed):
        for table in tables[:_SHOWN]:
            for each in database.tables[table]:
                name = quoted(each)
                texts = f"SELECT DISTINCT {name} AS text FROM {quoted(table)} WHERE typeof({name}) = 'text'"
                [(share,)] = database.run(f"SELECT avg(text IN ({known})) FROM ({texts} LIMIT {_MOST_VALUES})").rows
                if share and share >= _ALIKE:
                    return each
    return None


def _values(database: Database, tables: Sequence[str], question: str, query: str) -> Iterator[str]:
    """Where a value does occur: one that the question names and the query lacks, or one that it looks for in vain."""
    columns = {column.casefold() for names in database.tables.values() for column in names}
    compared = [
        (column, single.replace("''", "'") or double)
        for column, single, double in _COMPARISON.findall(query)
        if double.casefold() not in columns and not (single or double).isdigit()
    ]
    places = database.find([*(value for _, value in compared), *_phrases(question)][:_MOST_VALUES])
    if places is None:
        return

    def where(value: str) -> list[Place]:
        """In the query's own tables, if it is in any of them."""
        found = [place for place in places if place.value.casefold() == value.casefold()]
        return [place for place in found if place.table in tables] or found

    labelled = [place for place in places if _is_labelled(question, place)]
    named = dict.fromkeys(place.value.casefold() for place in places if _holds(question, place.value))
    for value in named:
        is_part = any(other != value and _holds(other, value) for other in named)
        if not (is_part or _holds(query, value) or any(_holds(value, place.value) for place in labelled)):
            yield _occurrences(where(value))
    for place in labelled:
        if place.table not in tables or not _holds(query, place.value):
            yield f"Use {_dotted(place.table, place.column)} = {_short(literal(place.value))}."
    for column, value in compared[:_SHOWN_PLACES]:
        found = where(value)
        own = [place for place in found if place.table in tables]
        meant = [place for place in own if place.column.casefold() == column.casefold()] or own
        if any((place.column.casefold(), place.value) == (column.casefold(), value) for place in meant):
            continue
        if len(meant) == 1:
            yield f"Use {written(meant[0].column)} = {_short(literal(meant[0].value))}."
        elif found:
            yield _occurrences(found)
        else:
            yield f"No column holds {_short(literal(value))}."
            yield from _examples(database, tables, column)


def _examples(database: Database, tables: Sequence[str], column: str) -> Iterator[str]:
    """How a column spells its values."""
    owners = [table for table in tables if column.casefold() in map(str.casefold, database.tables[table])]
    for table in owners[:1]:
        with contextlib.suppress(QueryFailed):
            result = database.run(f"SELECT DISTINCT {quoted(column)} FROM {quoted(table)} LIMIT {_SHOWN}")
            if texts := [_short(literal(value), 80) for (value,) in result.rows if isinstance(value, str)]:
                yield f"{column} has values such as {_listed(texts, 'and')}."


def _phrases(question: str) -> list[str]:
    words = [word.strip("\"'?!,;:()") for word in question.rstrip(".").split()]
    spans = (words[start : start + length] for length in range(1, _LONGEST_VALUE + 1) for start in range(len(words)))
    return [phrase for phrase in dict.fromkeys(map(" ".join, spans)) if len(phrase) > 2]


def _occurrences(places: Sequence[Place]) -> str:
    columns = list(dict.fromkeys(_dotted(place.table, place.column) for place in places))
    return f"{_short(literal(places[0].value))} is in {_listed(columns, 'and')}."


def _is_labelled(question: str, place: Place) -> bool:
    """As in "the ohio river", where the table `river` has it in `river_name` or `name`."""
    is_name = place.column.casefold() in ("name", f"{place.table}_name".casefold())
    return is_name and _holds(question, f"{place.value} {place.table}")


def _uses(question: str, term: str) -> bool:
    forms = (term, f"{term}s", f"{term}es", re.sub("y$", "ies", term))
    return any(_holds(question, form) for form in forms)


def _holds(text: str, phrase: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(phrase.casefold())}(?!\w)", text.casefold()) is not None


def _dotted(table: str, column: str) -> str:
    return f"{written(table)}.{written(column)}"


def _listed(names: Sequence[str], conjunction: str) -> str:
    *others, last = names[:_SHOWN_PLACES]
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def _short(text: str, keep: int = 200) -> str:
    return cut_middle(text, keep, " ... ")

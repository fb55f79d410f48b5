"""Statistics: the device says which columns it has, votes on where they lie, and sums them up."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from fedbus_core.blob import Blob
from fedbus_core.errors import DeviceError
from fedbus_core.protocol.device import Announcement
from fedbus_core.secure.sums import WIDE, Sums, Term, step_of
from fedbus_core.secure.terms import MOST_PARTS, Part
from fedbus_core.stats.bloom_table import Words
from fedbus_core.stats.findings import PARTIAL, ROWS, TABLES, Findings, lacks
from fedbus_core.stats.location import Location, Readings, vote
from fedbus_core.stats.moments import power_sums
from fedbus_core.stats.query import LEAST_DIFFERENT, LEAST_ROWS, StatsQuery
from fedbus_core.stats.survey import Facts, Survey, SurveyTables
from fedbus_core.stats.totals import NumberTotals, Totals
from fedbus_core.stats.votes import Votes
from fedbus_edge_client.data.dataset import data_path
from fedbus_edge_client.data.out_of_scale import CODES, STUCK_ROWS, STUCK_SHARE, few_wild
from fedbus_edge_client.data.whole_columns import WholeColumn, WholeTable, read_whole_columns
from fedbus_edge_client.kinds.kind import DeviceInput, Summands
from fedbus_edge_client.round.update import Update

MOST_GROUPS = MOST_PARTS - 2  # of columns. The rows and the check are parts too


@dataclass(frozen=True, slots=True)
class Unmasked(Update):
    """An answer that is yet to be masked, and so has its parts in place of bytes."""

    terms: dict[str, Term] = field(default_factory=dict)


class Statistics:
    """The device's half of each round. It reads its files once, and keeps them until the last."""

    def __init__(self) -> None:
        self._table: WholeTable | None = None

    def run(self, input: DeviceInput) -> Update:
        query, secure = input.brief.stats, input.brief.job.secure
        assert query
        survey, is_masked, remark = Findings.decode(input.model).survey, bool(secure), None
        table = self._read(input, query, survey)
        if survey is None:
            tables = _tables(query, table, secure.min_devices if secure else 0)
            terms = _terms({TABLES: tables.words})
        elif not survey.has_voted:
            terms = _terms(_votes(survey, table, is_masked=is_masked))
        else:
            totals = _totals(query, survey, table.columns, is_masked=is_masked)
            terms = {ROWS.name: Term(np.array([float(table.rows)]), WIDE)}
            terms |= _terms(_maskable(totals) if is_masked else totals.parts.words)
            lacked = (
                place
                for place, column in enumerate(survey.columns)
                if 2 * column.devices >= survey.devices and column.id not in table.columns
            )
            remark = PARTIAL if table.is_partial else lacks(lacked)
            self._table = None
        said = Announcement(job=input.invite.job, round=input.invite.round, remark=remark)
        if is_masked:
            return Unmasked(said, terms=terms)
        sums = Sums()
        for name, term in terms.items():
            part = Part(name, term.values.size, term.width)
            sums.put(part, term, step_of(part, None))
        data = sums.encode(sums.totals)
        return Update(said.model_copy(update={"update": Blob.of(data)}), data)

    def summands(self, input: DeviceInput, plain: Update) -> Summands:
        assert isinstance(plain, Unmasked)
        return Summands(plain.terms, {"remark": plain.announcement.remark})

    def _read(self, input: DeviceInput, query: StatsQuery, survey: Survey | None) -> WholeTable:
        """Reads the files again only if the fleet and this device differ on what is numeric."""
        path = data_path(input.task.data)
        numeric = {column.id for column in survey.columns if column.location} if survey else None
        if self._table and survey and self._table.suits(survey):
            return self._table
        self._table = None  # so that two are never in memory
        table = read_whole_columns(path, input.brief.job.data, query, numeric)
        if not table.rows:
            raise DeviceError("no_data", f"{path} holds no sound rows.")
        self._table = table
        return table


def _terms(parts: Mapping[str, Words]) -> dict[str, Term]:
    return {name: Term(words, 4, wraps=True) for name, words in parts.items()}


def _can_vote(column: WholeColumn, *, is_masked: bool) -> bool:
    if column.has_enough_readings:
        return True
    return is_masked and len(np.unique(column.ordered)) >= LEAST_DIFFERENT


def _tables(query: StatsQuery, table: WholeTable, least: int) -> SurveyTables:
    tables = SurveyTables(query, least=least)
    for role, name in table.roles.items():
        tables.add_role(role, name)
    for place, (id, own) in enumerate(table.columns.items()):
        facts = Facts(
            place=place,
            numeric=own.is_numeric,
            counted=own.cells is not None,
            in_log=own.in_log,
            filled=own.filled > 0,
            read=len(own.ordered) > 0,
            voting=_can_vote(own, is_masked=least > 0),
        )
        tables.add_column(id, own.name, own.holds, facts)
        common = own.common_values()
        for value, (text, _) in own.values().items():
            if value in common:
                tables.add_value(id, value, text)
    return tables


def _votes(survey: Survey, table: WholeTable, *, is_masked: bool) -> Mapping[str, Words]:
    votes = Votes(survey)
    votes.present[0] = 1
    if table.interval:
        votes.add_interval(table.interval)
    for id, words in votes.columns.items():
        if (own := table.columns.get(id)) and _can_vote(own, is_masked=is_masked):
            words[:] = vote(own.ordered)
    if not is_masked:
        return votes.parts.words
    # The other devices' votes will do, so what cannot be masked is left out.
    unfit = votes.parts.partly_filled()
    whole = (part for part in votes.parts.filled().items() if part[0] not in unfit)
    return dict(islice(whole, MOST_PARTS - 1))


def _totals(
    query: StatsQuery, survey: Survey, columns: dict[str, WholeColumn], *, is_masked: bool
) -> Totals:
    totals = Totals(query, survey)
    for column in survey.columns:
        if (own := columns.get(column.id)) is None or column.is_private:
            continue
        slots = totals.columns[column.id]
        slots.count[0] = own.filled
        if column.location and slots.numbers:
            # Without masks, a few readings could be read off their sums.
            if own.has_enough_readings or (is_masked and len(own.ordered)):
                least = 1 if is_masked else LEAST_ROWS
                _add_numbers(slots.numbers, own.ordered, column.location, query.codes, least)
        if column.labels is not None:
            values, common = own.values(), own.common_values()
            rows = {label.id: values.get(label.id, ("", 0))[1] for label in column.labels}
            slots.labels[:-1] = sent = [n if id in common else 0 for id, n in rows.items()]
            # Without masks, to say that a withheld value is a listed one may be to say which.
            slots.labels[-1] = max(own.filled - sum(rows.values() if is_masked else sent), 0)
    return totals


def _maskable(totals: Totals) -> Mapping[str, Words]:
    if totals.parts.partly_filled():
        raise DeviceError(
            "other_columns", "The first round did not see the columns that this device fills."
        )
    if len(filled := totals.parts.filled()) > MOST_GROUPS:
        raise DeviceError(
            "uneven_columns",
            f"Masks take at most {MOST_GROUPS} groups of columns that different devices fill.",
        )
    return filled


def _add_numbers(
    totals: NumberTotals,
    ordered: Readings,
    location: Location,
    codes: tuple[float, ...],
    least: int,
) -> None:
    count = len(ordered)
    totals.sums[:] = power_sums(ordered)
    totals.buckets[:] = np.diff(np.searchsorted(ordered, location.edges()), prepend=0, append=count)
    totals.fractions[0] = np.count_nonzero(ordered % 1)
    coded = np.searchsorted(ordered, codes, "right") - np.searchsorted(ordered, codes, "left")
    totals.codes[:] = np.where(coded >= least, coded, 0)
    distances = np.abs(ordered - location.middle)
    median = np.median(distances)
    peak = np.sort(np.where(np.isin(ordered, CODES), 0, distances))[-1 - few_wild(count) % count]
    ring, peak_ring = np.searchsorted(location.rings(), [median, max(median, peak)], "right") - 1
    totals.rings[ring] = totals.ring_peaks[peak_ring] = 1
    is_usual = ordered == (usual := ordered[count // 2])
    if count >= STUCK_ROWS and usual not in codes:
        totals.ring_stuck[ring], totals.constant[0] = is_usual.mean() >= STUCK_SHARE, is_usual.all()

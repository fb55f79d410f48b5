"""Releases: the models that are handed to the devices' applications.

A fleet has models, by name, and each has releases. For each name a device holds the newest release
that is meant for it, so a release to some devices hides nothing from the others.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, Literal, NamedTuple

from pydantic import Field
from xxhash import xxh3_64_intdigest

from fedbus_core import limits
from fedbus_core.blob import Blob
from fedbus_core.errors import FedbusError
from fedbus_core.job_state import JobState, RoundOf
from fedbus_core.metrics.names import F1, PERSONAL, PRECISION, RECALL, TEST
from fedbus_core.protocol.features import Features, lacking
from fedbus_core.values import DEFAULT_MODEL, Count, Id, MetricValues, ModelName, Value

JOB_KEY, ROUND_KEY, PERSONAL_KEY = "fedbus.job", "fedbus.round", "fedbus.personal"
MOST_SCORES = 24  # in a release, since every state message carries it

# What a release may replace on a device:
#   asked      any older one. An operator has said so, or the job has `when = "always"`.
#   no_worse   an older one for the same target. The fleet has compared them.
#   first      none. There was nothing to compare it with.
Basis = Literal["asked", "no_worse", "first"]


class Edition(NamedTuple):
    """Orders releases, so that a device's model is never taken back to an older one.

    The stamp is the Unix time in milliseconds, or more if that is needed to pass every stamp that
    the fleet knows. So it also orders releases across a restore from a backup, and across fleets.
    """

    lineage: Id
    stamp: Count
    serial: Count
    record: Id

    def follows(self, other: "Edition | None") -> bool:
        return other is None or self[1:] > other[1:]


class Holding(NamedTuple):
    """The release that a device holds of one model."""

    edition: Edition
    origin: RoundOf | None


class Candidate(Value):
    """One of a job's models, and the devices that it is for."""

    model: ModelName = DEFAULT_MODEL
    job: Id
    round: Count
    brief: Blob
    weights: Blob
    scores: MetricValues = Field(default_factory=dict)
    examples: Count = 0  # behind those scores, or 0 if that is not known
    target: str = ""  # equal for models that predict the same thing; empty if not known
    tags: Annotated[tuple[Id, ...], Field(max_length=limits.TAGS)] = ()  # devices need them all
    requires: Features = ()
    share: Annotated[float, Field(gt=0, le=1)] = 1  # of those devices

    @property
    def metadata(self) -> dict[str, str]:
        """What the model's file says of where it is from."""
        return {JOB_KEY: self.job, ROUND_KEY: str(self.round)}

    @classmethod
    def of(
        cls,
        job: JobState,
        round: int,
        weights: Blob,
        scores: Mapping[str, float],
        examples: int = 0,
    ) -> "Candidate":
        return cls(
            model=job.model,
            job=job.id,
            round=round,
            brief=job.brief,
            weights=weights,
            scores=main_scores(scores),
            examples=examples,
            target=job.target,
            tags=job.settings.tags,
            requires=job.requires.devices,
        )

    def meant_for(self, device: str, tags: Collection[str], features: Collection[str]) -> bool:
        fits = not lacking(self.tags, tags) and not lacking(self.requires, features)
        return fits and self.is_in_share(device)

    def is_in_share(self, device: str) -> bool:
        """The same devices are in every share of a model, so a larger one only adds devices."""
        place = xxh3_64_intdigest(f"{self.model}/{device}".encode()) / 2**64
        return place < self.share or self.share == 1

    def covers(self, other: "Candidate") -> bool:
        """Whether every device that the other is meant for would get this one in its place."""
        wider = not lacking(self.tags, other.tags) and not lacking(self.requires, other.requires)
        return self.model == other.model and wider and self.share >= other.share

    def overlaps(self, other: "Candidate") -> bool:
        """Whether the two are for the same devices, or one is for a part of the other's."""
        nested = not lacking(self.tags, other.tags) or not lacking(other.tags, self.tags)
        return self.model == other.model and nested

    def same_target(self, other: "Candidate") -> bool:
        return self.target == other.target or not (self.target and other.target)


class Shortfall(NamedTuple):
    """What a release has lost by one metric, through releases that were each within the noise."""

    loss: float  # against the best one before it. Below 0 if it has gained
    allowed: float  # the largest loss that noise has explained in any of those steps


Shortfalls = dict[str, Shortfall]  # by metric


class Grounds(Value):
    """Why a model was released, and so what it may replace."""

    basis: Basis = "asked"
    # The stamps of releases to other tags that it was not compared with. Their devices keep them.
    spares: Annotated[tuple[Count, ...], Field(max_length=limits.RELEASES)] = ()
    inherits: Count = 0  # the stamp of the newest asked release that it descends from
    shortfalls: Annotated[Shortfalls, Field(max_length=MOST_SCORES)] = Field(default_factory=dict)


class Release(Candidate, Grounds):
    """A candidate that has been released."""

    edition: Edition

    @property
    def holding(self) -> Holding:
        return Holding(self.edition, RoundOf(self.job, self.round))

    @property
    def asked_at(self) -> int:
        """An operator has agreed to the replacement of any release with an earlier stamp."""
        return self.edition.stamp if self.basis == "asked" else self.inherits

    def may_replace(self, held: Holding | None) -> bool:
        """As far as a server can tell. The device also checks the target."""
        if held is None:
            return True
        if held.edition.stamp in self.spares:
            return False
        own_job = held.origin is not None and held.origin.job == self.job
        return self.edition.follows(held.edition) and (self.basis != "first" or own_job)


Releases = tuple[Release, ...]  # the newest first


def with_release(releases: Releases, new: Release) -> Releases:
    """Those that no device would get any more are dropped."""
    kept = [old for old in releases if not new.covers(old)]
    if len(kept) >= limits.RELEASES:
        raise FedbusError(
            f"The fleet has {limits.RELEASES} releases for different models, tags and shares, "
            "which is the limit. Release one model to all of its devices first."
        )
    return new, *kept


def releases_for(
    releases: Releases, device: str, tags: Collection[str], features: Collection[str]
) -> Iterator[Release]:
    """Of each model, the newest release that is meant for this device."""
    found: set[str] = set()
    for release in releases:
        if release.model not in found and release.meant_for(device, tags, features):
            found.add(release.model)
            yield release


def held_back_notice(reason: str) -> str:
    return (
        f"The model is held back: {reason}. Devices keep what they have. `fedbus release` hands "
        "it over all the same."
    )


def main_scores(scores: Mapping[str, float]) -> dict[str, float]:
    """Those of the whole model, and then each class's recall, as far as they fit."""
    others = PRECISION, F1, TEST + PRECISION, TEST + F1, PERSONAL
    kept = [name for name in scores if not name.startswith(others)]
    kept.sort(key=lambda name: RECALL in name)
    return {name: scores[name] for name in kept[:MOST_SCORES]}

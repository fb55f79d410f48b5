"""Keeps every earlier job's final model, scores and history, and the audit trail.

The record names the last job that it put there, and each names the one before, in a chain.
So it is with the pages of the audit trail. Their files are `past-<digest>`, and are never pruned.

The record lists the last runs of jobs that repeat. Their files are `run-<digest>`, and go when the
run leaves that list. The archive fills in the background, and no round waits.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from fedbus_core.audit import AuditPage
from fedbus_core.blob import Blob, Buffer
from fedbus_core.consensus.record import PastRun, Record
from fedbus_core.job_state import JobState
from fedbus_core.machine.folder import Folder
from fedbus_core.machine.role import Role
from fedbus_core.metrics.breakdown import SECTION as SCORES
from fedbus_core.protocol.topics import Peer
from fedbus_core.transfer.fetcher import Fetcher
from fedbus_fl_server.checkpoints.store import blob_file
from fedbus_fl_server.transfer.viewing import Viewable

RETRY_SECONDS = 60.0
PAST, RUN = "past-", "run-"


def archive_files(digest: str) -> list[str]:
    """The names under which the archive may have this blob."""
    return [PAST + digest, RUN + digest]


def _results(job: JobState) -> list[Blob]:
    """A query's sections are its answer. Of a training job's, only the scores outlast it."""
    return [blob for name, blob in job.sections.items() if job.is_query or name == SCORES]


class Heads(NamedTuple):
    """Where the record leads into the archive."""

    job: Blob | None = None
    runs: tuple[PastRun, ...] = ()
    audit: Blob | None = None


class Archive:
    """Walks that chain, and pulls from other servers what this one lacks."""

    def __init__(self, role: Role, folder: Folder, peers: Callable[[], list[Peer]]) -> None:
        self.fetcher = Fetcher(role)
        self.viewable = Viewable()  # of the jobs that the last walk came by
        self._role, self._folder, self._peers = role, folder, peers
        self._heads = Heads()
        self._retry_at = float("inf")
        self._lacking: set[Blob] = set()  # at every peer, when last asked

    def follow(self, record: Record) -> None:
        if (heads := Heads(record.archive, record.runs, record.audit)) != self._heads:
            self._heads = heads
            self._fill({})

    def tick(self) -> None:
        self.fetcher.tick()
        if self._role.now >= self._retry_at:
            self._retry_at = float("inf")
            self._lacking.clear()
            self._fill({})

    def _fill(self, fetched: Mapping[Blob, Buffer]) -> None:
        walk = partial(self._walk, self._heads, fetched)
        self._role.work(walk, self._walked, lambda _: self._retry_later())

    def _walked(self, files: "_Files") -> None:
        self.viewable = files.viewable
        self._fetch_next(files.missing)

    def _retry_later(self) -> None:
        self._retry_at = self._role.now + RETRY_SECONDS

    def _fetch_next(self, missing: list[Blob]) -> None:
        blob, peers = next((b for b in missing if b not in self._lacking), None), self._peers()
        if blob is None or not peers:
            if missing:
                self._retry_later()
            return

        def lacking() -> None:
            self._lacking.add(blob)
            self.fetcher.keep_only(())
            self._fetch_next(missing)

        self.fetcher.want(blob, peers, lambda data: self._fill({blob: data}), lacking=lacking)

    def _walk(self, heads: Heads, fetched: Mapping[Blob, Buffer]) -> "_Files":
        """Copy what this server has into the archive, and note what it lacks. Run as work."""
        files, (link, runs, page) = _Files(self._folder, fetched), heads
        while page and (content := files.keep_link(page, PAST)):
            page = AuditPage.model_validate_json(content).previous
        while link and (job := files.keep_job(link, PAST)):
            link = job.previous
        # Until it has each run's state, it cannot know which files that names.
        if [files.keep_job(run.state, RUN) for run in runs].count(None) == 0:
            files.delete_others(RUN)
        return files


class _Files:
    """The archive's files during one walk."""

    def __init__(self, folder: Folder, fetched: Mapping[Blob, Buffer]) -> None:
        self.missing: list[Blob] = []
        self.viewable = Viewable()
        self._folder, self._fetched = folder, fetched
        self._names, self._wanted = set(folder.names()), set[str]()

    def keep_link(self, link: Blob, prefix: str) -> bytes | None:
        """Keeps a blob that names others, and returns its content. None if it is missing."""
        if not self._keep(link, prefix, blob_file(link.digest)):
            return None
        content = self._folder.read(prefix + link.digest)
        if Blob.of(content) != link:
            self._folder.delete(prefix + link.digest)
            self.missing.append(link)
            return None
        return content

    def keep_job(self, state: Blob, prefix: str) -> JobState | None:
        if (content := self.keep_link(state, prefix)) is None:
            return None
        job = JobState.decode(content)
        self.viewable.add_blobs(state)
        self.viewable.add_job(job)
        for blob in (job.brief, job.weights, *_results(job)):
            self._keep(blob, prefix, blob_file(blob.digest))
        if self._keep(job.history, prefix, job.history_name) and job.history_name in self._names:
            self._folder.delete(job.history_name)
        return job

    def delete_others(self, prefix: str) -> None:
        for name in self._names - self._wanted:
            if name.startswith(prefix):
                self._folder.delete(name)

    def _keep(self, blob: Blob, prefix: str, source: str) -> bool:
        self._wanted.add(name := prefix + blob.digest)
        if name in self._names or not blob.size:
            return True
        data = self._fetched.get(blob)
        if data is None and source in self._names:
            data = self._folder.read(source, 0, blob.size)
        if data is None or Blob.of(data) != blob:
            self.missing.append(blob)
            return False
        self._folder.write(name, data)
        self._names.add(name)
        return True

"""The audit trail is stored with the checkpoints."""

from fedbus_core.audit import AuditPage
from fedbus_core.revoked import Revoked
from tests.simulation.fleet import Fleet


def trail(fleet):
    record = fleet.state.committed
    acts, link = list(record.acts), record.audit
    while link:
        page = AuditPage.model_validate_json(bytes(fleet.fetch(link)))
        acts, link = [*page.acts, *acts], page.previous
    return acts


def test_every_act_outlasts_the_server_that_first_stored_it_and_a_recovery():
    fleet = Fleet(servers=1).start()
    fleet.submit(1000, min_seconds=1)
    verbs = ["pause", "resume"] * 5
    for verb in verbs:
        assert fleet.command(verb) is None
    assert fleet.submit(1) is not None  # refused, and so no act
    fleet.release(job := fleet.job, share=0.5)
    fleet.servers.append(fleet.add_server("s1"))
    fleet["s1"].start()
    fleet.world.run(10)
    fleet["s0"].kill(), fleet["c0"].kill()
    fleet.add_coordinator("c1").start()
    fleet.wait(lambda: fleet.state.reason and fleet.state.reason.needs_recovery)
    assert fleet.command("recover") is None
    assert fleet.command("extend", rounds=7) is None
    acts = trail(fleet)
    assert [act.action for act in acts] == ["submit", *verbs, "release", "recover", "extend"]
    assert {act.who for act in acts} == {"op"} and {act.job for act in acts} == {job.id, None}
    assert "share 0.5" in acts[-3].detail and acts[-1].detail == "7 more rounds"
    assert sorted(acts, key=lambda act: act.time) == acts and len(fleet.state.committed.acts) < 4


def test_a_revocation_that_is_told_twice_is_listed_once():
    fleet = Fleet(servers=1).start()

    def revoke(*ids):
        told = fleet.ask(lambda operator, done: operator.revoke(Revoked.of(ids), done, ids[-1]))
        fleet.wait(lambda: told)
        assert told == [None]

    revoke("d0"), revoke("d0"), revoke("d0", "d1")
    assert [act.detail for act in trail(fleet)] == ["d0", "d1"]

"""Optimisers, late updates, tags, stopping, robustness, privacy and compression, in a fleet."""

import numpy as np
import pytest

from fedbus import FedbusError, Result
from fedbus_fl_server.aggregation.participation_counts import entries
from tests.simulation.fleet import Fleet, number
from tests.simulation.test_method import INITIAL, local_model, trained_in, uneven


def by_the_paper(name, rounds):
    """Algorithm 2 of Reddi et al., and heavy-ball momentum."""
    x, m, v = INITIAL["w"].astype(float), 0.0, 1e-3**2
    for round in range(1, rounds + 1):
        models = [local_model(x, device, round) for device in range(6)]
        delta = np.average(models, axis=0, weights=[20 + 13 * d for d in range(6)]) - x
        if name == "momentum":
            m = 0.7 * m + delta
            x = x + m
            continue
        m = 0.9 * m + 0.1 * delta
        v = (
            0.99 * v + 0.01 * delta**2
            if name == "adam"
            else v - 0.01 * delta**2 * np.sign(v - delta**2)
        )
        x = x + 0.01 * m / (np.sqrt(v) + 1e-3)
    return x


@pytest.mark.parametrize("name", ["momentum", "adam", "yogi"])
def test_an_optimiser_follows_its_formula_through_the_death_of_everything(name):
    fleet = Fleet(servers=3, devices=6, train=uneven)
    fleet.start().submit(8, INITIAL, job={"aggregate": {"optimizer": name}})
    fleet.reach(5)
    for process in fleet.world.processes.values():
        process.kill(will=False)
    fleet.start().wait(lambda: fleet.state)
    fleet.reach(7)
    fleet["s0"].kill()
    fleet.finish()
    np.testing.assert_allclose(fleet.weights()["w"], by_the_paper(name, 8), atol=2e-6)


def test_statistics_bypass_the_optimiser():
    def train(weights, task):
        return Result({"w": weights["w"] + 1, "bn.running_var": weights["bn.running_var"] / 10}, 1)

    fleet, ones = Fleet(train=train), np.ones(3, np.float32)
    settings = {"aggregate": {"optimizer": "adam", "learning_rate": 1.0}}
    fleet.run(4, {"w": ones, "bn.running_var": ones}, job=settings)
    np.testing.assert_allclose(fleet.weights()["bn.running_var"], 1e-4, rtol=1e-4)


def test_the_learning_rate_decays_from_round_to_round():
    fleet = Fleet(train=lambda w, task: Result({"w": w["w"] + task.config["learning_rate"]}, 1))
    fleet.run(3, job={"train": {"learning_rate": 8.0, "decay": 0.5}})
    assert fleet.weights()["w"].tolist() == [8 + 4 + 2] * 4


def test_the_learning_rate_stays_from_decay_rounds_on():
    fleet = Fleet(train=lambda w, task: Result({"w": w["w"] + task.config["learning_rate"]}, 1))
    fleet.run(4, job={"train": {"learning_rate": 8.0, "decay": 0.5, "decay_rounds": 2}})
    assert fleet.weights()["w"].tolist() == [8 + 4 + 4 + 4] * 4


def test_only_devices_with_the_jobs_tags_train_and_get_its_model():
    tags = {"d0": ("pump", "eu"), "d1": ("pump",), "d2": ("eu", "pump", "v2"), "d4": ("eu",)}
    fleet = Fleet(servers=2, devices=5, tags=tags)
    assert [line["requests"] for line in fleet.run(2, tags=["pump", "eu"])] == [2, 2]
    assert trained_in(fleet, 1) == {"d0", "d2"}
    fleet.world.run(1)
    assert {d.name for d in fleet.devices if "model.npz" in d.disk.files} == {"d0", "d2"}


def distance_from_three(weights, task):
    return {"loss": abs(weights["w"][0] - 3)}


@pytest.mark.parametrize(
    ("stop", "lines", "best"), [({"target": 1.0}, 3, 3), ({"patience": 2}, 6, 3), ({}, 9, 3)]
)
def test_a_job_stops_at_its_target_or_on_a_plateau_with_its_best_model(stop, lines, best):
    fleet = Fleet(servers=2, evaluate=distance_from_three, keep=1)
    assert len(fleet.run(9, job={"stop": stop})) == lines
    fleet.world.run(1)
    assert fleet.weights()["w"][0] == fleet.released("d0")["w"][0] == best
    assert (fleet.state.committed.releases[0].round, fleet.job.scores) == (best, {"loss": 0})


def test_a_stop_metric_that_nobody_reports_is_pointed_out():
    fleet = Fleet(evaluate=distance_from_three)
    fleet.start().submit(9, job={"stop": {"metric": "los"}})
    fleet.wait(lambda: fleet.job.round == 2)
    assert "'los', so it stops nothing. There are: loss" in fleet.state.warnings[0]


def own_weight(weights, task):
    weights["w"][number(task.device)] += 1
    return Result(weights, 10)


@pytest.mark.parametrize("sample", [{}, {"devices": 5, "over_select": 1.0}])
def test_a_slow_devices_update_joins_a_later_round_once_at_a_discount(sample):
    fleet = Fleet(servers=2, devices=10, train=own_weight)
    fleet.seconds = lambda device, round: 10 if device == "d0" else 1
    settings = {"max_staleness": 20, "fair_share": False, **sample}
    history = fleet.run(40, {"w": np.zeros(10, np.float32)}, **settings)
    assert max(line["seconds"] for line in history[1:-1]) < 3  # the last round waits for all
    trained = sorted(round for device, _, round in fleet.trainings if device == "d0")
    joined = [line for line in history if line["late"]]
    assert len(trained) - 1 <= len(joined) <= len(trained) and len(joined) >= 2
    pairs = zip(trained, joined, strict=False)
    expected = sum((1 + line["round"] - round) ** -0.5 / line["updates"] for round, line in pairs)
    expected += (trained[-1] == 40) / history[-1]["updates"]
    assert fleet.weights()["w"][0] == pytest.approx(expected, rel=1e-5)


def test_fair_share_gives_a_slow_device_as_much_say_as_a_fast_one():
    fleet = Fleet(servers=2, devices=10, train=own_weight)
    fleet.seconds = lambda device, round: 10 if device == "d0" else 1
    fleet.start().submit(150, {"w": np.zeros(10, np.float32)}, max_staleness=20, fair_share=True)
    fleet.reach(70)
    fleet["s0"].kill()
    fleet.finish()
    slow, fast = fleet.weights()["w"][:2]
    assert slow == pytest.approx(fast, rel=0.1)


def test_an_update_past_max_staleness_does_not_count():
    fleet = Fleet(devices=10, train=own_weight)
    fleet.seconds = lambda device, round: 10 if device == "d0" else 1
    fleet.run(25, {"w": np.zeros(10, np.float32)}, max_staleness=3, seconds=1.5)
    assert fleet.weights()["w"][0] == 0


@pytest.mark.parametrize("servers", [1, 3])
def test_the_median_withstands_a_fifth_of_the_devices_flipping_their_updates(servers):
    def train(weights, task):
        hostile = number(task.device) % 5 == 0
        step = 0.2 * (1 - weights["w"]) + np.random.default_rng(task.seed).normal(size=4) * 0.01
        return Result({"w": weights["w"] + step * (-3.9 if hostile else 1)}, 500 if hostile else 10)

    def error(method):
        fleet = Fleet(servers=servers, devices=20, train=train)
        fleet.run(25, job={"aggregate": {"method": method}})
        return np.abs(fleet.weights()["w"] - 1).max()

    assert error("median") < 0.1
    assert error("mean") > 1


def test_clipping_bounds_each_update():
    fleet = Fleet(devices=2, train=lambda w, t: Result({"w": w["w"] + 1 + number(t.device)}, 1))
    fleet.run(1, job={"aggregate": {"clip": 3.0}})
    np.testing.assert_allclose(fleet.weights()["w"], (1 + 1.5) / 2, rtol=1e-6)


def private(**settings):
    return {"privacy": {"epsilon": 4.0, "delta": 1e-5, "clip": 0.5} | settings}


def test_noise_has_the_stated_spread_whoever_reports_and_however_many_servers():
    def train(weights, task):
        if task.device == "d0":
            raise ValueError
        return Result({"w": weights["w"] + 1000}, 10 ** number(task.device), {"loss": 1.0})

    fleet = Fleet(servers=3, devices=5, train=train, evaluate=distance_from_three)
    [line] = fleet.run(1, {"w": np.zeros(40_000, np.float32)}, job=private(epsilon=200.0))
    w, noise = fleet.weights()["w"], fleet.job.budget.noise
    assert w.std() == pytest.approx(noise * 0.5 / 5, rel=0.02)
    assert w.mean() == pytest.approx(4 * 0.5 / 200 / 5, rel=0.1)
    assert (line["updates"], line["examples"], line["metrics"], fleet.job.scores) == (4, 0, {}, {})
    assert fleet.job.previous_round.baseline is None


def test_a_device_whose_budget_is_spent_is_not_invited_and_history_shows_epsilon():
    accounting = pytest.importorskip("dp_accounting")
    fleet = Fleet(servers=2, devices=12)
    history = fleet.run(50, job=private(participations=3), devices=4, over_select=1.0)
    ledger = entries(fleet["s0"].disk.files[f"blob-{fleet.job.sections['participations'].digest}"])
    counts = [sum(device == f"d{n}" for device, _, _ in fleet.trainings) for n in range(12)]
    assert sorted(ledger["count"]) == sorted(counts) and max(counts) == 3
    assert len(history) < 12 and "privacy budget" in fleet.job.notice
    for line, most in ((history[0], 1), (history[-1], 3)):
        accountant = accounting.pld.PLDAccountant()
        accountant.compose(accounting.GaussianDpEvent(fleet.job.budget.noise), most)
        assert line["epsilon"] == pytest.approx(accountant.get_epsilon(1e-5), abs=2e-3)
    assert history[-1]["epsilon"] == 4


def test_under_privacy_history_does_not_show_how_well_updates_compress():
    def bytes_up(train):
        job = private() | {"compression": {"upload": "int8"}}
        return Fleet(train=train).run(1, {"w": np.zeros_like(TARGET)}, job=job)[0]["bytes_up"]

    assert bytes_up(toward_the_target) == bytes_up(lambda weights, task: Result(weights, 1))


def test_an_uncommitted_model_is_not_served_to_an_operator():
    fleet = Fleet(servers=2)
    fleet.start().submit(2, job=private(), min_seconds=30)
    fleet.wait(lambda: fleet.triggers("first", 1))
    fleet.world.run(5)
    blob = fleet["s1"].machine.replica.vote.proposal.job.weights
    assert blob != fleet.job.weights
    answers = fleet.ask(lambda op, done: op.fetch(blob.digest, blob, done, lambda: done("lacking")))
    fleet.wait(lambda: answers)
    assert answers == ["lacking"]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"aggregate": {"method": "median"}}, "a median is no sum"),
        ({"aggregate": {"clip": 1.0}}, "clips every update itself"),
        ({"stop": {"metric": "accuracy"}}, "publish no metrics"),
        ({}, "GroupNorm"),
    ],
)
def test_what_privacy_cannot_cover_is_refused_at_submit(settings, reason):
    with pytest.raises((ValueError, FedbusError), match=reason):
        Fleet().begin_submit(
            1, {"bn.running_var": np.ones(2, np.float32)}, job=private() | settings
        )


def test_top_k_with_server_momentum_is_refused_at_submit():
    settings = {"compression": {"upload": "topk"}, "aggregate": {"optimizer": "momentum"}}
    with pytest.raises(ValueError, match="can then diverge"):
        Fleet().begin_submit(1, job=settings)


TARGET = np.random.default_rng(0).normal(size=20_000).astype(np.float32)


def toward_the_target(weights, task):
    noise = np.random.default_rng(task.seed).normal(size=TARGET.shape) * 0.01
    return Result({"w": weights["w"] + 0.1 * (TARGET - weights["w"]) + noise}, 10)


@pytest.mark.parametrize(
    ("upload", "download", "up", "down"),
    [("float16", "float16", 2, 2), ("int8", "none", 3.9, 0.9), ("topk", "int8", 20, 6)],
)
def test_compression_saves_bytes_and_still_learns_through_a_failover(upload, download, up, down):
    fleet = Fleet(servers=2, devices=4, train=toward_the_target)
    settings = {"compression": {"upload": upload, "download": download}}
    fleet.start().submit(60, {"w": np.zeros_like(TARGET)}, job=settings)
    fleet.reach(30)
    fleet["s0"].kill()
    history = fleet.finish()
    assert {line["updates"] for line in history} == {4}
    assert np.std(fleet.weights()["w"] - TARGET) < 0.06
    exact = 60 * 4 * TARGET.nbytes
    assert exact / sum(line["bytes_up"] for line in history) > up
    assert exact / sum(line["bytes_down"] for line in history) > down
    fleet.world.run(1)
    assert (fleet.released("d0")["w"] == fleet.weights()["w"]).all()


def test_under_privacy_a_fleet_that_grows_does_not_lengthen_the_step():
    fleet = Fleet(devices=20, train=lambda weights, task: Result({"w": weights["w"] + 1}, 1))
    for device in fleet.devices[2:]:
        device.plugged = False
    fleet.start().submit(
        6, {"w": np.zeros(10_000, np.float32)}, job=private(epsilon=1000.0), min_seconds=3
    )
    fleet.reach(1)
    for device in fleet.devices:
        device.plugged = True
    assert fleet.finish()[-1]["updates"] == 20
    assert fleet.weights()["w"].mean() == pytest.approx(6 * 0.5 / 100, rel=0.25)

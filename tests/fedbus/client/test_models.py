from fedbus.client.models import choose
from tests.fedbus.rounds import job, line, model


def test_a_model_comes_with_the_scores_that_the_next_committed_round_gave_it():
    history = [
        line(1, metrics={"loss": 9}),
        line(2, outcome="skipped", digest=model(1).digest),
        line(3, metrics={"loss": 5, "train_loss": 4, "test_loss": 3}),
    ]
    finished = job(3, scores={"loss": 1})

    choices = [choose(finished, history, round) for round in range(4)]

    assert [choice.weights for choice in choices] == [model(0), model(1), model(1), model(3)]
    assert [choice.scores for choice in choices] == [{"loss": n} for n in (9, 5, 5, 1)]

from grpo.records import Episode, Rollouts, Turn
from grpo.run.logger import sample_metrics
from grpo.trainer.learner import OptimStats, UpdateStats, update_metrics
from tiny import BOS, EOS, episode, group


def test_metrics_of_worked_samples():
    episodes = [episode([BOS], [5, 5, 5]), Episode((Turn((BOS,), (EOS,), (-2.0,), "end_token"),))]
    batch = Rollouts([group([1, 0], episodes), group([0.5, None], episodes)], {"x": [1, 2]})
    assert sample_metrics(batch) == {
        "reward": 0.5,
        "reward/r": 0.5,
        "spread/r": 0.25,
        "truncated_fraction": 0.5,
        "tied_fraction": 0.5,
        "unscored_fraction": 0.25,
        "answer_tokens": 2,
        "entropy": 0.5,
        "logged/x": 1.5,
    }


def test_metrics_of_worked_updates():
    updates = [
        UpdateStats(8, 8, 0.1, {"kl": 0, "clip_fraction": 0}, 0.08, 8, 1, 1, OptimStats(1)),
        UpdateStats(
            8, 8, 0.4, {"kl": 1.6, "clip_fraction": 4}, 0.08, 8, 0.7, 1.5, OptimStats(float("nan"))
        ),
    ]
    assert update_metrics(updates, True, passes=2) == {
        "lr": 0.0,
        "kl": 0.1,
        "clip_fraction": 0.25,
        "ratio_min": 0.7,
        "ratio_max": 1.5,
        "trained_tokens": 8,
        "loss": 0.25,
        "grad_norm": None,
        "skipped_updates": 1,
        "sampler_gap": 0.01,
    }
    assert "kl" not in update_metrics(updates, False)


def test_rounding_noise_is_zero_variance():
    metrics = sample_metrics(Rollouts([group([0.1 + 0.2, 0.3])]))
    assert (metrics["tied_fraction"], metrics["spread/r"]) == (1, 0)

"""A stand-in for the library, with the habits of its tasks that matter to us."""

from reasoning_gym.factory import DATASETS


def create_dataset(name, **options):
    task, config = DATASETS[name]
    return task(config(**options))

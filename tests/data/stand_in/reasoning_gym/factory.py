import os
import random
import time
from dataclasses import dataclass


@dataclass
class Options:
    size: int
    seed: int
    most: int = 10**6
    signed: bool = False


class Number:
    def __init__(self, options):
        assert options.most > 0, "most must be positive"
        self.options, self.seed = options, options.seed

    def __len__(self):
        return self.options.size

    def __getitem__(self, index):
        print("Generating")
        question, answer = self.draw(random.Random(self.seed + index).randrange(self.options.most))
        return {"question": question, "answer": answer, "metadata": {"made": time.time()}}

    def draw(self, number):
        return f"{number}?", str(number)

    def score_answer(self, answer, entry):
        return len(entry["answer"]) / len(answer) if entry["answer"] in answer else 0.0


class Letters(Number):
    """It depends on the hash seed and on the global generator."""

    def draw(self, number):
        return f"{''.join(set('abcdefgh'))} {random.random():.3f} {number}", f"a{number}\nb * c"


class Formula(Number):
    def draw(self, number):
        return f"Make {number}", f"{number} - 1 + 1"

    def score_answer(self, answer, entry):
        return 1.0 if eval(answer) == eval(entry["answer"]) else 0.25


class Lax(Formula):
    def score_answer(self, answer, entry):
        return 1.0


class Forgetful(Formula):
    def score_answer(self, answer, entry):
        return float(answer.endswith("+ 1"))


class Strict(Formula):
    def score_answer(self, answer, entry):
        return 0.0


class Gappy(Number):
    """Of three rows, one has no answer to give, and the checker fails that of another."""

    def draw(self, number):
        return f"{number}?", ["", "bad", "good"][number % 3]

    def score_answer(self, answer, entry):
        return float(answer == entry["answer"] != "bad")


class Writing(Number):
    """As codeio does, when it runs a program."""

    def draw(self, number):
        with open("rows.csv", "w") as file:
            file.write("made up")
        return f"{number}?", os.getcwd()


TASKS = Number, Letters, Formula, Lax, Forgetful, Strict, Gappy, Writing
DATASETS = {task.__name__.lower(): (task, Options) for task in TASKS}

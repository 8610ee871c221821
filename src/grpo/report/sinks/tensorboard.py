"""TensorBoard's event files, in the run directory."""

from grpo.report.sinks.sink import Opening, Sink


class TensorBoardSink(Sink):
    fix = "See that the run directory can be written"

    def __init__(self, opening: Opening) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder = opening.folder / "tensorboard"
        self.needs_past = opening.first_step == 1 or not folder.exists()
        # `purge_step` hides what a killed run logged after its last checkpoint. A new run needs one
        # too, since TensorBoard takes the first that it reads for the start, and purges nothing.
        purge_step = 0 if self.needs_past else opening.first_step
        self._writer = SummaryWriter(str(folder), purge_step=purge_step)

    def log(self, step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()  # or a kill would lose steps that a checkpoint already holds

    def close(self, stop: BaseException | None) -> None:
        self._writer.close()

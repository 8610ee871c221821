"""The training loop, and the learner that turns groups into optimiser steps."""

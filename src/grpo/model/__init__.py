"""Everything that touches a language model: loading, sampling and scoring."""

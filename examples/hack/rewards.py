import re


def teams_in(text):
    return set(re.findall("billing|delivery|technical|return", text.lower()))


def names_team(completions, answer, **kwargs):
    """1 if the answer names the right team. This can be gamed."""
    pairs = zip(completions, answer, strict=True)
    return [float(team.lower() in teams_in(text)) for text, team in pairs]


def names_only_team(completions, answer, **kwargs):
    """1 if it names the right team, and no other."""
    pairs = zip(completions, answer, strict=True)
    return [float({team.lower()} == teams_in(text)) for text, team in pairs]

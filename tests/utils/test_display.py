from grpo.utils.display import Display


def test_text_is_never_markup_or_a_terminal_command(capsys):
    Display().note("[bold]a[/oops] :smile: \x1b[2J\r\u202e é")
    assert capsys.readouterr().err == "[bold]a[/oops] :smile: \\x1b[2J\\r\\u202e é\n"


def test_a_step_is_one_line_of_its_known_values(capsys):
    metrics = {"step": 7, "reward": 0.5, "tied_fraction": 0.25, "truncated_fraction": 1, "kl": None}
    Display().step(metrics, 10)
    line = "step  7/10  reward 0.500  zero-variance  25%  truncated 100%\n"
    assert capsys.readouterr().err == line

from grpo.utils.display import Display


def test_text_is_never_markup_or_a_terminal_command(capsys):
    Display().note("[bold]a[/oops] :smile: \x1b[2J\r\u202e é")
    assert capsys.readouterr().err == "[bold]a[/oops] :smile: \\x1b[2J\\r\\u202e é\n"

"""A checkpoint, in parts: its structure, each numbered block, and the tensors outside them."""


def test_nothing_is_wrong_with(findings):
    assert not findings, "\n".join(findings)

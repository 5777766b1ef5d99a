import pytest

from rulebound.projection import formulations


@pytest.fixture
def no_shortcuts(monkeypatch):
    """Simplices and outputs in order go to the general solvers, which these plain models then test."""
    monkeypatch.setattr(formulations, "shortcut_route", lambda *_: None)


@pytest.fixture(params=["shortcuts", "no_shortcuts"])
def either_route(request):
    if request.param == "no_shortcuts":
        request.getfixturevalue("no_shortcuts")

"""Chosen presences and rivals, since a random model's mean nothing."""

from dataclasses import replace

from unghost.attribution.plan import Plan

VERDICTS = {"cat": (0.5, None), "sheep": (0.25, "dog"), "bus": (0.125, None)}


def impose_verdicts(monkeypatch):
    """On every image, for plans whose prompts are among those of `VERDICTS`."""
    apply = Plan.apply

    def imposed(plan, *arguments):
        maps = apply(plan, *arguments)
        presence, rival = maps.scores.presence.clone(), maps.scores.rival.clone()
        for i, (score, word) in enumerate(map(VERDICTS.get, plan.prompts)):
            presence[:, i], rival[:, i] = score, plan.words.index(word) if word else -1
        return replace(maps, scores=maps.scores._replace(presence=presence, rival=rival))

    monkeypatch.setattr(Plan, "apply", imposed)

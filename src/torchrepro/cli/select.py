"""The command select."""

import json
from typing import Any

from torchrepro.cli.results import Result
from torchrepro.cli.terminal import Terminal
from torchrepro.images.source import ImageUnderTest, NoImage, dry_run_image, image_under_test
from torchrepro.model.record import UNKNOWN_COMMIT, ImageIdentity
from torchrepro.selection.tiers import Selection
from torchrepro.store.registry import publish
from torchrepro.testing.nightly import requested_categories
from torchrepro.testing.run import store_plan
from torchrepro.testing.select import UNCHECKED, choose, delta_of, tier_of
from torchrepro.util.text import first_line
from torchrepro.util.units import plural
from torchrepro.workspace.actions import set_outputs
from torchrepro.workspace.context import Context


def _subject(context: Context, terminal: Terminal) -> ImageUnderTest:
    request = context.request
    if request.tree:
        return ImageUnderTest(ImageIdentity(ref=""), UNKNOWN_COMMIT)
    try:
        return dry_run_image(context) if request.dry_run else image_under_test(context)
    except NoImage as missing:
        if request.image or request.push:
            raise
        terminal.warn(missing.cause)
        return dry_run_image(context)


def _line(selection: Selection, test: str) -> str:
    keyword = f' -k "{selection.keywords[test]}"' if test in selection.keywords else ""
    return first_line(f"{test}{keyword}" + (f"  ({selection.reasons[test]})" if selection.reasons else ""), 2000)


def select_command(context: Context, terminal: Terminal) -> Result:
    request = context.request
    categories = [request.category] if request.category else requested_categories(context)
    shards = {category: request.shards or context.config.category(category).shards for category in categories}
    if request.push:
        context.registry_to_push_to()
    context.planned_here = True
    subject = _subject(context, terminal)
    if not subject.identity.id:
        terminal.say(UNCHECKED)
    chosen = {category: choose(context, subject, category) for category in categories}
    plans = {}
    for category, selection in chosen.items():
        terminal.show(f"{category}: {plural(len(selection.tests), 'file')}", style="bold")
        terminal.write("".join(f"  {_line(selection, test)}\n" for test in selection.tests))
        if subject.identity.id:
            plan = store_plan(context, subject, category, selection)
            if request.push:
                publish(context, plan)
            count = max(1, min(shards[category], len(plan.record.estimates)))
            plans[category] = {"id": plan.record.id, "shards": [f"{n + 1}/{count}" for n in range(count)]}
    set_outputs(plans=json.dumps(plans))
    document: dict[str, Any] = {
        "platform": context.config.name,
        "sha": subject.sha,
        "tier": tier_of(context),
        "checked": bool(subject.identity.id),
        "categories": {category: list(selection.tests) for category, selection in chosen.items()},
        "unknown": sorted({test for selection in chosen.values() for test in selection.unknown}),
        "plans": plans,
    }
    if tier_of(context) == "delta":
        delta = delta_of(context, subject)
        document |= {"base": delta.base, "changed": delta.changed, "ranked": delta.ranked, "notes": delta.notes}
        for key in ("reasons", "keywords", "left_out"):
            document[key] = {category: getattr(selection, key) for category, selection in chosen.items()}
    return Result(0, document)
